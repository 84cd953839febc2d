//! Actions that run at the same time.

use super::once::{rewind, steps, with_history};
use super::place::*;
use crate::harness::*;

#[test]
fn a_rewind_takes_back_or_keeps_all_of_a_command_whose_changes_another_step_got() {
    each_place("true", |place| {
        let has = |name: &str| place.sh(&format!("test -e {name}")).code == Some(0);
        place.step("earlier", "touch earlier");
        let two =
            place.start("two", "mkfifo /tmp/go /tmp/done; (cat /tmp/go; touch two; echo >/tmp/done) & true");
        let one = place.start("one", "touch one");
        // This ends first, and so gets what `two` writes meanwhile.
        place.step("three", "touch three; : >/tmp/go; cat /tmp/done");
        for mut command in [one, two] {
            assert!(command.wait().unwrap().success());
        }
        for id in ["one", "two", "three"] {
            place.ctl(&format!("rewind --before {id}")).ok();
            assert!(has("earlier") && !has(id), "before {id}");
            place.ctl(&format!("rewind {id}")).ok();
            assert!(has(id), "after {id}");
        }
    });
}

#[test]
fn changes_to_files_that_are_sent_together_are_each_their_own_step() {
    let host = Served::new();
    let wire = with_history(&host);
    let names = Vec::from_iter((0..20).map(|n| format!("file-{n:02}")));
    names.iter().for_each(|name| wire.send(name, write(name, "")));
    names.iter().for_each(|_| assert!(wire.recv().unwrap().error().is_none()));
    let changed = steps(&wire).into_iter().map(|it| (it.id, it.changes.unwrap().entries));
    let changed = changed.map(|(id, entries)| (id, Vec::from_iter(entries.into_iter().map(|it| it.path))));
    assert_eq!(
        Vec::from_iter(changed),
        Vec::from_iter(names.iter().map(|it| (it.clone(), vec![it.clone()])))
    );
    wire.call(Rewind { before: true, ..rewind("file-10") }).unwrap();
    assert!(host.tree.has("file-09") && !host.tree.has("file-10"));
}

#[test]
fn a_step_has_its_change_to_a_file_that_a_running_command_goes_on_writing() {
    let host = Served::new();
    let wire = with_history(&host);
    let writer = host.connect().to("w");
    writer.send("writer", sh("until test -e stop; do echo >>shared; done"));
    eventually("it writes", || host.tree.has("shared"));
    wire.call_as("short", sh("echo mark >>shared")).unwrap();
    wire.call(write("stop", "")).unwrap();
    writer.answer::<Exec>("writer").unwrap();
    wire.call(rewind("short")).unwrap();
    assert!(host.tree.read("shared").contains("mark"));
}
