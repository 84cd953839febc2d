//! What commands and file actions find in an image.

use super::rig::{Layer, TestImage, busybox};
use super::system::*;
use crate::harness::*;

#[test]
fn commands_are_root_with_the_images_variables_and_none_of_the_machines_system() {
    each_checkout(|cell| {
        let Sandbox { tree, home, .. } = cell.sandbox;
        home.executable(".cargo/bin/tool", "#!/bin/sh\n");
        tree.write("mine", "the checkout's\n");
        let line = r#"id -u; id -g; pwd; ls; echo "$GREETING $PATH $HOME $LANG $LC_ALL $SSL_CERT_FILE $CARGO_HOME"; touch made"#;
        let mut execctl = cell.client();
        execctl
            .env("PATH", format!("{}:/usr/bin", path_str(home.path(".cargo/bin"))))
            .env("CARGO_HOME", "/c");
        execctl.envs([("LANG", "de_DE.UTF-8"), ("LC_ALL", "de_DE.UTF-8"), ("SSL_CERT_FILE", "/ca.pem")]);
        let ran = execctl.args(["run", "--", "sh", "-c", line]).run();
        assert_eq!(ran.ok(), "0\n0\n/srv/app\nmine\nfrom the image /bin /root C   \n");
        let ids = |path| tree.path(path).metadata().map(|it| (it.uid(), it.gid())).unwrap();
        assert_eq!(ids("made"), ids(""));
        cell.all_fail(&[], &["ls /usr/bin/env", "ls /etc/os-release", &format!("ls {}", path_str(home))]);
        assert_eq!(cell.sh_with(&["--set-env", "GREETING=mine"], "echo $GREETING").ok(), "mine\n");
        assert_eq!(cell.sandbox.sh("test $(id -u) != 0 && pwd").ok().trim_end(), path_str(tree));
    });
}

#[test]
fn the_workdir_is_the_root_of_file_actions() {
    each_checkout(|cell| {
        let (tree, moved) = (&cell.sandbox.tree, cell.and("--workdir /link/new/here"));
        moved.execctl_with("text", &["write", "sub/file"]).ok();
        assert_eq!(moved.sh("pwd; cat sub/file /link/app/main.txt").ok(), "/srv/new/here\ntextthe image's\n");
        for path in ["/srv/new/here/sub/file".into(), path_str(tree.path("sub/file"))] {
            assert_eq!(moved.execctl(&["read", &path]).ok(), "text");
            assert_eq!(moved.sh(&format!("cat {path}")).ok(), "text");
        }
        assert_eq!(
            moved.client().current_dir(tree.path("sub")).words("-C .. run pwd").run().ok(),
            "/srv/new/here\n"
        );
        moved.ctl("read /etc/motd").refused("outside_workspace");
        moved.execctl_with("new", &["write", "--cell", "/etc/motd"]).ok();
        assert_eq!(moved.sh("cat /etc/motd").ok(), "new");
        for wrong in ["/", "relative", "/proc/x", "/.execd", "/etc/motd", "/etc/motd/x", "/link/.."] {
            cell.and("--workdir").and(wrong).sh("true").refused("invalid_request");
        }
        cell.sandbox.sh_with(&["--workdir", "/app"], "true").refused("invalid_request");
    });
}

#[test]
fn one_root_serves_each_workdir_in_turn() {
    each_checkout(|cell| {
        let real = path_str(&cell.sandbox.tree);
        cell.sandbox.tree.write("mine", "text");
        for workdir in ["/one", &real, "/two", "/one"] {
            let ran = cell.and("--workdir").and(workdir).sh(&format!("pwd; cat {real}/mine"));
            assert_eq!(ran.ok(), format!("{workdir}\ntext"));
        }
    });
}

#[test]
fn an_image_that_names_no_workdir_has_the_checkout_at_its_own_path() {
    let Some(layer) = busybox() else { return };
    each_user(|sandbox| {
        let cell = With::new(sandbox, "--image")
            .and(&TestImage::of(layer.clone()).layout(&sandbox.outside, "image"));
        assert_eq!(cell.sh("pwd").ok().trim_end(), path_str(&sandbox.tree));
        cell.ctl("workspace create empty").ok();
        assert_eq!(sandbox.ctl_sh("-w empty run", "pwd; ls -A; touch new").ok(), "/workspace\n");
    });
}

#[test]
fn another_user_is_refused_and_never_played_by_root() {
    let Some(layer) = busybox() else { return };
    let accounts = Layer::new().file("etc/passwd", "root:x:0:0::/:/bin/sh\nbob:x:1000:1000::/:/bin/sh\n");
    let image = TestImage::new([layer, accounts], json!({"User": "bob"}));
    each_user(|sandbox| {
        let cell = With::new(sandbox, "--image").and(&image.layout(&sandbox.outside, "image"));
        assert_has(cell.sh("true").refused("unsupported"), &["\"bob\"", "--user root"]);
        assert_has(cell.and("--user bob").sh("true").refused("unsupported"), &["only root"]);
        let cell = cell.and("--user root");
        assert_eq!(
            cell.sh("touch f; chown bob:1000 f && stat -c %u:%g f; su root -c 'id -u'").ok(),
            "0:0\n0\n"
        );
        let ran = cell.sh("su bob -c 'id -u'");
        assert!(ran.code != Some(0) && ran.stdout.is_empty() && ran.stderr.contains("su: "), "{ran:?}");
    });
}

#[test]
fn an_image_of_a_hundred_layers_runs_in_place_and_in_a_fork() {
    let Some(first) = busybox() else { return };
    let layers = (1..100).map(|n| Layer::new().file(&format!("layers/{n}"), "").file("last", n.to_string()));
    let image = TestImage::new([first].into_iter().chain(layers), json!({}));
    let sandbox = Sandbox::new(is_root().then_some(ORDINARY));
    let cell = With::new(&sandbox, "--image").and(&image.layout(&sandbox.outside, "image"));
    ["branch create b", "branch create f --from b"].iter().for_each(|it| drop(cell.ctl(it).ok()));
    for place in ["run", "--branch f run"] {
        assert_eq!(cell.ctl_sh(place, "ls /layers | wc -l; cat /last").ok(), "99\n99");
    }
}

#[test]
fn the_repository_is_read_without_git_or_a_c_library() {
    each_checkout(|cell| {
        cell.sandbox.tree.commit_file("file", "old\n");
        cell.sh("echo new > file").ok();
        assert_has(&cell.ctl("repo diff").ok(), &["-old\n+new\n"]);
    });
}

#[test]
fn an_id_runs_once() {
    each_task(|task| {
        for _ in 0..2 {
            task.ctl_sh("--id once run", "echo x >> /etc/count").ok();
            task.sandbox.restart();
        }
        assert_eq!(task.sh("cat /etc/count").ok(), "x\n");
    });
}

#[test]
fn root_may_listen_on_any_port_and_reaches_only_what_is_allowed() {
    let server = Server::start();
    each_checkout(|cell| {
        assert_eq!(cell.sh("httpd -p 80 -h /etc && wget -Y off -qO- http://localhost/motd").ok(), "hello\n");
        cell.sandbox.restart();
        let fetch = format!("wget -qO- http://{}/", server.address);
        cell.all_fail(&[], &[&fetch]);
        assert_eq!(cell.and(&server.allowed()).sh(&fetch).ok(), "hello");
    });
}

#[test]
fn other_backends_and_whole_agents_refuse_an_image_before_pulling_it() {
    let sandbox = Sandbox::new(None);
    for words in ["--backend landlock run true", "--experimental --backend runsc run true", "agent -- true"] {
        assert_has(sandbox.ctl(&format!("--image oci:nowhere {words}")).refused("unsupported"), &["image"]);
        sandbox.restart();
    }
}

#[test]
fn a_policy_file_names_an_image_beside_itself() {
    each_checkout(|cell| {
        cell.sandbox.outside.write("policy.toml", "\u{feff}image = \"oci:image\"\r\nworkdir = \"/w\"");
        assert_eq!(
            cell.sandbox.sh_with(&["--policy", "../policy.toml"], "pwd; cat /etc/motd").ok(),
            "/w\nhello\n"
        );
    });
}

#[test]
fn the_shell_is_the_images_and_a_workdir_that_it_lacks_is_named() {
    each_checkout(|cell| {
        let mut shell = Person::starts(cell.client().env("SHELL", "/usr/bin/zsh").arg("shell"));
        shell.sees("(execd work) ");
        shell.types("exit 7\n");
        assert_eq!(shell.waits(), Some(7));
        assert_has(&cell.ctl("workspace create typo --workdir /svr/app").stderr, &["nothing at /svr/app"]);
        assert_eq!(cell.ctl("workspace create right").stderr, "");
    });
}
