//! What every backend does about changes in place.

use super::*;

#[test]
fn no_write_reaches_an_installers_cache_and_a_sensitive_change_is_named() {
    each_backend(|on| {
        on.outside.write("cache", "cached\n");
        on.tree.mkdir(".venv");
        for file in [".venv/first.py", ".venv/later.py"] {
            fs::hard_link(on.outside.path("cache"), on.tree.path(file)).unwrap();
            let ran = on.sh(&format!("echo x >>{file} && echo x >>.envrc"));
            ran.ok();
            assert_eq!([on.tree.read(file), on.outside.read("cache")], ["cached\nx\n", "cached\n"]);
            assert_has(&ran.stderr, &[".envrc changed"]);
        }
    });
}

#[test]
fn no_file_action_of_a_models_makes_a_setting() {
    each_backend(|on| {
        let mut model = Model::start(on, &[]);
        assert_has(&model.write(".claude/settings.json"), &["error[denied]"]);
        assert!(!on.tree.has(".claude/settings.json"));
    });
}
