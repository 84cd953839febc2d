//! An ending tells a kill from the end of its cell.

use super::*;

#[test]
fn an_ending_says_what_stopped_its_cell() {
    let sandbox = Sandbox::new(None);
    let stopped_by = |flags: &str, ender: &str| {
        let id = fresh_id();
        let mut run = sandbox.client();
        let run =
            run.words(&format!("{flags} --id {id} --json run -- sh -c")).arg("echo up; sleep 600").spawn();
        eventually("it runs", || sandbox.ctl(&format!("{flags} output {id}")).text() == "up\n");
        sandbox.ctl(&ender.replace("ID", &id)).ok();
        let ending = finish(run.unwrap()).json()["exec"]["ending"].take();
        assert_eq!(ending["killed"], true, "{ending}");
        ending["stopped_by"].as_str().unwrap_or_default().to_owned()
    };
    sandbox.ctl("workspace create w .").ok();
    for name in ["a", "b", "c"] {
        sandbox.ctl(&format!("-w w branch create {name}")).ok();
    }
    assert_eq!(stopped_by("-w w", "-w w kill ID"), "");
    assert_eq!(stopped_by("-w w --branch a", "-w w branch commit a"), "STOPPED_BY_DECISION");
    assert_eq!(stopped_by("-w w --branch b", "-w w branch abort b"), "STOPPED_BY_DECISION");
    assert_eq!(stopped_by("-w w", "workspace rebuild w"), "STOPPED_BY_REBUILD");
    assert_eq!(stopped_by("-w w --branch c", "workspace stop w"), "STOPPED_BY_STOP");
    sandbox.ctl("workspace start w").ok();

    sandbox.ctl_sh("-w w --id server run --detach", "echo up; sleep 600").ok();
    let (attached, _) = first_line(sandbox.client().words("-w w attach server"));
    sandbox.ctl("-w w ps").ok();
    sandbox.ctl("workspace stop w").ok();
    assert_has(&finish(attached).stderr, &["killed, since the workspace was stopped"]);
    sandbox.ctl("workspace start w").ok();

    assert_eq!(stopped_by("-w w", "workspace destroy --force w"), "STOPPED_BY_DESTROY");
    assert_eq!(stopped_by("-C .", "shutdown"), "STOPPED_BY_SHUTDOWN");
}
