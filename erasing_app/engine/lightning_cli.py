"""The LightningCLI behind every command that takes `--config`, `--model.*`, `--data.*` and `--trainer.*`."""

import json
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from textwrap import shorten
from typing import Any

import yaml
from jsonargparse import Namespace
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from lightning.pytorch.utilities.warnings import PossibleUserWarning

import erasing_app.tasks  # noqa: F401  (a class that is imported can be named without its module)
from erasing_app.callbacks.selection import HardSampleSelection
from erasing_app.datamodules import DataModule
from erasing_app.engine.sync_batch_norm import FusedSyncBatchNorm
from erasing_app.errors import UserError, check_argument
from erasing_app.runtime import hardware
from erasing_app.runtime.allocator import configure_allocator
from erasing_app.settings.class_lookup import list_class_settings
from erasing_app.settings.command_line import is_help_option, split_options
from erasing_app.settings.comparison import flatten_settings
from erasing_app.settings.overrides import SETTING_GROUPS, is_settings_option, merge_options
from erasing_app.settings.parser import SPEC_KEY, Parser, translate_parser_errors
from erasing_app.settings.type_hints import reject_null_values
from erasing_app.structures.spec import Spec
from erasing_app.transforms.erasing import pixel_erasing, random_erasing, robust_erasing  # noqa: F401  (likewise)

TRAINER_DEFAULTS = {"enable_model_summary": False, "num_sanity_val_steps": 0, "use_distributed_sampler": False}
SUPPORTED_PRECISIONS = ("32", "32-true", "16", "16-mixed", "bf16", "bf16-mixed")


class ErasingAppCLI(LightningCLI):
    """Merge the presets, files and flags of a command line, and parse the result.

    No data is read and no class is instantiated until `instantiate_components`, and nothing is run.

    Args:
        command: The command's name.
        description: The command's help text.
        arguments: The command line after the command's name.
        add_command_flags: Adds the flags that are specific to the command to the parser.
        stored_settings: The settings of a run, which `arguments` override.
    """

    datamodule: DataModule
    model: Any
    parser: Parser

    def __init__(
        self,
        command: str,
        description: str | None,
        arguments: Sequence[str],
        add_command_flags: Callable[[LightningArgumentParser], None],
        stored_settings: dict[str, Any] | None = None,
    ) -> None:
        suppress_lightning_messages()
        configure_allocator()
        self._add_command_flags = add_command_flags
        self._prepare_data: Callable[[DataModule], Spec] = lambda datamodule: datamodule.spec
        options = split_options(arguments)
        # The options after `--data.help X` select nested help, and are not settings.
        help_index = next((index for index, option in enumerate(options) if is_help_option(option)), len(options))
        help_options = options[help_index:]
        options = options[:help_index]
        self._merged_settings = merge_options(list(filter(is_settings_option, options)), stored_settings)
        self._command_options = [option for option in options if not is_settings_option(option)] + help_options
        check_argument(
            "data" in self._merged_settings or help_options,
            "No dataset is selected. Add a preset, such as -c cifar10. `erasing-app presets` lists them.",
        )
        with translate_parser_errors(self._iterate_known_flags()):
            super().__init__(
                LightningModule,
                DataModule,
                subclass_mode_model=True,
                subclass_mode_data=True,
                save_config_callback=None,
                seed_everything_default=0,
                parser_class=Parser,
                parser_kwargs={"prog": f"erasing-app {command}", "description": description},
                run=False,
                load_from_checkpoint_support=False,
            )

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        self.parser.add_trainer_arguments()
        parser.set_defaults({f"trainer.{name}": value for name, value in TRAINER_DEFAULTS.items()})
        parser.add_lightning_class_args(LightningModule, "model", subclass_mode=True)
        parser.add_lightning_class_args(DataModule, "data", subclass_mode=True)

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--help-all", action="help", help="Show all flags and exit.")
        parser.add_argument(
            "--selection",
            type=HardSampleSelection | None,
            help="Train only on the hardest samples of each package, or null.",
        )
        # The network determines the default size and normalization of the images; the data determines the outputs.
        parser.link_arguments("model.init_args.arch", "data.init_args.arch")
        parser.link_arguments("data", SPEC_KEY, lambda data: self._prepare_data(data), apply_on="instantiate")
        self._add_command_flags(parser)

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        command_arguments = [argument for option in self._command_options for argument in option.format_arguments()]
        self.config = parser.parse_args([f"--config={json.dumps(self._merged_settings)}", *command_arguments])
        reject_null_values(self.config.as_dict(), {"model": [], "data": [], "seed_everything": []})
        seed = self.config.seed_everything
        check_argument(0 <= seed < 2**32, f"--seed_everything must be in [0, {2**32 - 1}], got {seed}.")
        for key, value in list(self.config.items()):
            if isinstance(value, Path) and key.startswith(("data.", "model.")):
                self.config[key] = value.expanduser().absolute()  # so that the run opens from any directory

    def instantiate_classes(self) -> None:
        """Defer to `instantiate_components`, so that a finished or conflicting run is detected before data is read."""

    @property
    def settings(self) -> dict[str, Any]:
        """The settings that describe the run, as plain data and without the command's flags."""
        settings = yaml.safe_load(self.parser.dump(self.config, skip_unset=False, skip_validation=True))
        return {key: value for key, value in settings.items() if key in SETTING_GROUPS}

    def instantiate_components(self, prepare_data: Callable[[DataModule], Spec] | None = None) -> None:
        """Instantiate the data module and the model. `prepare_data` gets the former and returns the model's spec."""
        self._prepare_data = prepare_data or self._prepare_data
        component_config = self.config.clone()
        del component_config["trainer"]
        with translate_parser_errors():
            self.config_init = self.parser.instantiate(component_config)
        self.datamodule = self.config_init.data
        self.datamodule.seed = int(self.config.seed_everything)
        self.model = self.config_init.model
        self.selection: HardSampleSelection | None = self.config_init.selection
        self._add_configure_optimizers_method_to_model(None)

    def create_trainer(self, **overrides: Any) -> Trainer:
        """Create the trainer. `overrides` replace its settings, but extend its callbacks, loggers and plugins."""
        parser = Parser()  # `self.parser` would apply its links, which read the training data
        parser.add_trainer_arguments()
        with translate_parser_errors():
            settings = dict(vars(parser.instantiate(Namespace(trainer=self.config.trainer)).trainer))
        for key in ("callbacks", "logger", "plugins"):
            settings[key] = [*overrides.pop(key, ()), *_convert_to_list(settings[key])]
        settings["logger"] = settings["logger"] or False
        if settings["sync_batchnorm"]:
            settings["plugins"].append(FusedSyncBatchNorm())
        settings["precision"] = settings["precision"] or hardware.get_native_precision(settings["accelerator"])
        check_argument(settings["limit_test_batches"] != 0, "--trainer.limit_test_batches must be above 0, got 0.")
        check_argument(
            str(settings["precision"]) in SUPPORTED_PRECISIONS,
            f"--trainer.precision {settings['precision']} is not supported. Use bf16-mixed or 32-true.",
        )
        if settings["devices"] == "auto":
            settings |= hardware.get_launcher_settings()
        try:
            trainer = Trainer(**settings | overrides)
        except (MisconfigurationException, ValueError, TypeError) as error:
            raise UserError(f"The --trainer settings do not work here: {shorten(str(error), 250)}") from error
        hardware.check_process_count(trainer.strategy.root_device, trainer.num_devices)
        return trainer

    def _iterate_known_flags(self) -> Iterator[str]:
        """Yield every valid flag, including those of the selected classes."""
        yield from self.parser.list_flags()
        for key, value in flatten_settings(self._merged_settings).items():
            parent, _, name = key.rpartition(".")
            if name == "class_path":
                yield from (f"--{parent}.{setting}" for setting in list_class_settings(str(value)))


def _convert_to_list(value: Any) -> list[Any]:
    if value is None or isinstance(value, bool):
        return []
    return value if isinstance(value, list) else [value]


def suppress_lightning_messages() -> None:
    """Disable Lightning's banners, tips and heuristic warnings, none of which a user can act on."""
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", category=PossibleUserWarning)
    warnings.filterwarnings("ignore", ".*LeafSpec.*|You have overridden `transfer_batch_to_device`")
