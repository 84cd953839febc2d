//! Denials in the result of the command that met them.

use super::*;

#[test]
fn a_result_lists_each_denial_once_and_a_replay_does_too() {
    let sandbox = Sandbox::new(None);
    let line = "for url in https://a.test http://b.test:81 https://a.test; do curl -s $url; done; true";
    let first = sandbox.ctl_sh("--json --id fetch run", line).json();
    let denial = |target| json!({"code": "needs_grant", "target": target, "grant": {"allow_net": [target]}});
    assert_eq!(first["exec"]["denied"], json!([denial("a.test:443"), denial("b.test:81")]));
    assert_eq!(sandbox.ctl_sh("--json run", "true").json()["exec"]["denied"], Value::Null);

    sandbox.restart();
    let again = sandbox.ctl_sh("--json --id fetch run", line).json();
    assert_eq!((&again["replayed"], &again["exec"]["denied"]), (&json!(true), &first["exec"]["denied"]));
    let cloned = sandbox.ctl("--json git -- ls-remote https://c.test/repository").json();
    assert_eq!(wanted(&cloned["git"]), ["c.test:443"]);
}

#[test]
fn commands_that_run_at_once_each_get_their_own() {
    each_user(|sandbox| {
        let line = "until [ -e started ]; do sleep 0.01; done; curl -s http://back.test; touch done; false";
        sandbox.ctl_sh("--id back run --detach", line).ok();
        let line = "curl -s http://front.test; touch started; until [ -e done ]; do sleep 0.01; done";
        assert_eq!(wanted(&sandbox.ctl_sh("--json run", line).json()["exec"]), ["front.test:80"]);
        assert_eq!(wanted(&sandbox.ctl("--json wait back").json()["wait"]), ["back.test:80"]);
        assert_has(&sandbox.ctl("wait back").stderr, &["Pass --allow-net back.test:80,"]);
    });
}

#[test]
fn the_list_is_bounded_and_fits_beside_the_largest_output() {
    let sandbox = Sandbox::new(None);
    let name = vec!["a".repeat(61); 4].join(".") + ".test";
    let line = format!("curl -s 'http://{name}:[1-17]/'; head -c 1000000 /dev/zero");
    let reply = sandbox.ctl_sh("--json run", &line).json();
    assert_eq!(wanted(&reply["exec"]), (1..=16).map(|port| format!("{name}:{port}")).collect::<Vec<_>>());
}
