//! What every backend takes from the owner's home: git's settings and toolchains, and no secret.

use super::*;
use crate::cell::git_pointers::{CLEAN_UP, assert_whole, idle_worktree};
use crate::cell::git_settings::{CREDENTIALS, configure, script};

#[test]
fn git_has_the_owners_settings_as_they_are_now() {
    each_backend(|on| {
        on.tree.commit_all();
        let holder = on.hold();
        let commit = || {
            on.ctl("git -- commit --allow-empty -m it").ok();
            on.as_owner("git log -1 --format='%ae %B'")
        };
        assert_eq!(commit(), "owner@example.com it\n\n");
        configure(on, &format!("{CREDENTIALS}[include]\npath = ~/later\n[core]\nhooksPath = ~/hooks\n"));
        assert_eq!(commit(), "owner@example.com it\n\n");
        on.home.write("later", "[user]\nemail = later@example.com\n");
        for word in ["first", "second"] {
            script(&on.home, "hooks/commit-msg", &format!("echo {word} > \"$1\""));
            assert_eq!(commit(), format!("later@example.com {word}\n\n"));
        }
        on.all_fail(&[], &["git config --list | grep canary", "grep -r canary \"${GIT_CONFIG_SYSTEM%/*}\""]);
        finish(holder).ok();
    });
}

#[test]
fn a_sibling_worktree_is_not_pruned() {
    each_backend(|on| {
        on.tree.commit_all();
        idle_worktree(on, "../early");
        let holder = on.hold();
        idle_worktree(on, "~/late");
        on.sh(CLEAN_UP).ok();
        if on.backend.name != LANDLOCK.name {
            on.all_fail(
                &[],
                &["echo x > .git/commondir", "echo x > .git/worktrees/late/commondir", "mv .git/refs .git/x"],
            );
        }
        finish(holder).ok();
        ["../early", "~/late"].iter().for_each(|path| assert_whole(on, path));
    });
}

const NEEDED: &str = ".cargo/bin/it .cargo/registry/it .rustup/toolchains/it .pyenv/versions/3/lib/it \
    miniconda3/envs/e/bin/it .local/bin/it .local/share/pipx/venvs/p/bin/it .local/share/uv/tools/t/bin/it \
    .local/share/mise/installs/node/22/bin/it .local/share/mise/installs/zig/1/zig .local/share/pnpm/global/it \
    .nvm/nvm.sh .nvm/versions/node/v22/bin/it .npm-global/bin/it .volta/tools/image/node/22/bin/it .bun/bin/it \
    .deno/bin/it go/bin/it go/pkg/mod/it .sdkman/candidates/maven/3/bin/it .m2/repository/it \
    .gradle/caches/modules-2/it .gradle/wrapper/it .rbenv/versions/3/bin/it .gem/ruby/it \
    .asdf/installs/nodejs/22/bin/it .ghcup/bin/it .opam/default/bin/it";
const PRIVATE: &str = "go/src/other/.env go/pkg/mod/cache/vcs/it/config .nvm/versions/node/v22/etc/npmrc \
    .gradle/develocity/keys.properties .gradle/init.d/login.gradle .gradle/daemon/8/out.log \
    .gradle/caches/build-cache-1/it .cargo/credentials.toml.bak .pyenv/versions/3/pip.conf \
    miniconda3/envs/e/.condarc miniconda3/envs/e/conda-meta/state .local/share/pipx/logs/it \
    .local/share/uv/tools/t/uv-receipt.toml .local/share/mise/installs/node/22/etc/npmrc .npm-global/etc/npmrc \
    .volta/hooks.json .bun/install/global/.npmrc .sdkman/candidates/maven/3/conf/settings.xml .m2/settings-work.xml \
    .rbenv/vars .asdf/installs/nodejs/22/etc/npmrc .opam/log/it .opam/default/.opam-switch/sources/it";

#[test]
fn toolchains_show_what_they_need_and_no_other_project_or_token() {
    each_backend(|on| {
        NEEDED.split_whitespace().for_each(|path| on.home.write(path, "needed\n"));
        let write_secrets = |name: &str| {
            let tops = NEEDED.split_whitespace().filter(|it| !it.starts_with(".local/bin")).map(|path| {
                Path::new(path)
                    .iter()
                    .take(if path.starts_with(".local") { 3 } else { 1 })
                    .collect::<PathBuf>()
            });
            let mut paths: Vec<_> = tops.map(|top| path_str(top.join(name))).collect();
            paths.extend(PRIVATE.split_whitespace().map(String::from));
            paths.push(format!(".nvm/versions/node/{name}/etc/npmrc"));
            paths.iter().for_each(|path| on.home.write(path, SECRET));
            let line = format!("cd {}; cat {NEEDED} {}; true", path_str(&on.home), paths.join(" "));
            assert_eq!(on.sh(&line).ok(), "needed\n".repeat(NEEDED.split_whitespace().count()));
        };
        write_secrets("early");
        let holder = on.hold();
        write_secrets("late");
        finish(holder).ok();
    });
}

const CARGO_CONFIG: &str = "\u{feff}# token = 'canary'\r
registry = { token = 'canary', global-credential-providers = ['cargo:token-from-stdout echo canary'] }
[registries.token-mirror]
index = 'sparse+https://me:canary@mirror.example/'
token = 'canary'
[env]
WORD = 'works'
DEPLOY_KEY = { value = 'canary' }
[target.it]
linker = 'mold'";

#[test]
fn cargos_config_is_shown_without_its_tokens() {
    each_backend(|on| {
        on.home.write(".cargo/config.toml", CARGO_CONFIG);
        let line = format!("cat ~/.cargo/config.toml {}/.cargo/config.toml; true", path_str(&on.home));
        let shown = on.sh(&line).ok();
        assert_has(&shown, &["sparse+https://mirror.example/", "token-mirror", "works", "mold"]);
        assert!(!shown.contains("canary"), "{shown}");
        if on.backend.name == NAMESPACES.name {
            let holder = on.hold();
            on.home.write(".cargo/config.toml", CARGO_CONFIG.replace("mold", "lld"));
            let shown = on.sh(&line).ok();
            assert!(shown.contains("lld") && !shown.contains("canary"), "{shown}");
            finish(holder).ok();
        }
    });
}

#[test]
fn go_builds_from_the_owners_module_cache_in_a_workspace_beside_other_projects() {
    skip_unless!(installed("go"));
    each_of(&[NAMESPACES, LANDLOCK], |on| {
        let (module, project) = (on.outside.mkdir("example.com/dep@v1.0.0"), on.home.mkdir("go/src/it"));
        let proxy = on.outside.mkdir("proxy/example.com/dep/@v");
        module.write("dep.go", "package dep\nconst Word = \"works\"\n");
        proxy.write("v1.0.0.mod", "module example.com/dep\n");
        proxy.write("v1.0.0.info", r#"{"Version": "v1.0.0"}"#);
        project.write("go.mod", "module it\ngo 1.18\nrequire example.com/dep v1.0.0\n");
        project
            .write("it.go", "package main\nimport \"example.com/dep\"\nfunc main() { println(dep.Word) }\n");
        on.home.write("go/src/other/.env", SECRET);
        on.as_owner("cd ..; python3 -c \"import zipfile, sys; zipfile.ZipFile(sys.argv[1], 'w').write(sys.argv[2])\" \
                proxy/example.com/dep/@v/v1.0.0.zip example.com/dep@v1.0.0/dep.go
                export GOPROXY=file://$PWD/proxy GOSUMDB=off; cd ~/go/src/it; go mod tidy");
        let line = "GOPROXY=off go run . 2>&1 && ! cat ../other/.env";
        assert_eq!(on.execctl(&["-C", &path_str(&project), "run", "--", "sh", "-c", line]).ok(), "works\n");
    });
}
