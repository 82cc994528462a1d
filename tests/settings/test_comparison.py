from erasing_app.settings.comparison import diff_settings


def create_settings(erasing=None, arch_options=None, trainer=(), root="images", **data_arguments):
    data = {"class_path": "Data", "init_args": {"erasing": erasing, "root": root, **data_arguments}}
    model = {"class_path": "Task", "init_args": {"arch_options": arch_options}}
    return {"data": data, "model": model, "trainer": {"max_steps": 5, **dict(trainer)}}


def test_diff_settings_ignores_runtime_only_and_new_keys():
    changed = create_settings(root="moved", new_setting=1, trainer={"devices": 2, "new_flag": True})
    assert diff_settings(create_settings(), changed) == {}


def test_diff_settings_reports_added_feature_and_option():
    changed = create_settings({"class_path": "Erasing", "init_args": {"p": 1}}, {"width": 3})
    assert diff_settings(create_settings(), changed) == {
        "data.erasing.class_path": (None, "Erasing"),
        "model.arch_options.width": (None, 3),
    }
