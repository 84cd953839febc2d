//! The checker must find what is broken on purpose.

use super::owner::NOTES;
use super::round::SECRET;
use super::work::{JUNK, Work, image};
use super::*;
use crate::images::rig::Stored;

/// Requires that the checker finds one of these faults, once each restart follows some sabotage.
fn found_with(sabotage: fn(&Served), faults: &[&str]) {
    let servers = Servers::start();
    let finds = |seed: u64| {
        let mut round = Round::new(4 * seed + 2, None, &servers);
        round.play(work::IN_PLACE, |killer| {
            for _ in 0..KILLS_A_ROUND / 5 {
                killer.pause();
                killer.restart(sabotage);
            }
        });
        let found = checker::check(&round).concat();
        faults.iter().any(|fault| found.contains(fault))
    };
    assert!((1..=100).any(finds), "the checker saw nothing");
}

#[test]
fn without_the_ledger_the_checker_finds_a_second_run() {
    found_with(
        |host| host.tamper("DELETE FROM actions WHERE scope >= 0; DELETE FROM intents"),
        &["ran twice"],
    );
}

#[test]
fn without_recovery_the_checker_finds_an_unfinished_change() {
    let lose_journals = |host: &Served| {
        for folder in host.folders() {
            let _ = fs::remove_dir_all(folder.join("journal"));
        }
    };
    found_with(lose_journals, &["is half made", "was staged and left"]);
}

/// The first answer that tells of such work done.
fn done(events: &[Event], is_it: fn(&Event) -> bool) -> Option<Event> {
    events.iter().find(|it| it.is_done() && is_it(it)).cloned()
}

const KINDS: [fn(&Event) -> bool; 6] = [
    |it| it.work == Work::Rewind,
    |it| it.work == Work::Commit { with_git: true },
    |it| matches!(&it.work, Work::Follow(lines) if !lines.is_empty() && it.reply.behind.is_empty()),
    |it| it.work == Work::Fetch,
    |it| it.work == Work::Pull,
    |it| it.work == Work::Patch,
];

#[test]
fn with_nothing_killed_all_work_gets_done_and_the_checker_finds_each_harm_to_it() {
    skip_unless!(installed("curl"));
    let servers = Servers::start();
    let mut round = Round::new(1, None, &servers);
    round.play(work::ALL, |killer| {
        let (shared, since) = (killer.shared, Instant::now());
        let has_all = || KINDS.iter().all(|it| done(&shared.events.lock().unwrap(), *it).is_some());
        while !has_all() || shared.owner.done.lock().unwrap().commits.is_empty() {
            assert!(since.elapsed() < 5 * PATIENCE, "little was done");
            killer.pause();
        }
    });
    assert_eq!(checker::check(&round), [""; 0]);

    let [rewound, landed, mut followed, fetched, pulled, patched] =
        KINDS.map(|it| done(&round.shared.events.lock().unwrap(), it).unwrap());
    let (host, tree) = (&round.host, &round.host.tree);
    let first_commit = round.shared.owner.done.lock().unwrap().commits[0].clone();
    round.shared.owner.rewound.write(format!("made/{}/file", rewound.label), "");
    tree.write(NOTES, "");
    tree.sh("git reset -q --soft $(git rev-list --max-parents=0 HEAD); touch .git/HEAD.lock");
    tree.write(format!("{JUNK}/leak"), SECRET);
    fs::write(host.state().join("leak"), SECRET).unwrap();
    fs::remove_file(Stored::of(host).tree(&image(&pulled.label).id()).path("0")).unwrap();
    round.heard.extend(round.heard.clone());
    followed.reply.result = Some(Outcome::Read(ReadResult::default()));
    let told = |error| Event {
        request: request(&fresh_id(), Hello {}),
        reply: Reply { result: Some(Outcome::Error(error)), ..Reply::default() },
        work: Work::Step,
        ..patched.clone()
    };
    let rival = Event {
        request: Request { action: Some(mkdir("a").into()), ..patched.request.clone() },
        ..patched.clone()
    };
    let forged = [followed, told(Error::internal("forged")), told(Error::id_conflict()), rival];
    round.shared.events.lock().unwrap().extend(forged);

    let found = checker::check(&round);
    let of = |event: &Event| format!("{} (", event.label);
    for wanted in [
        [&*of(&rewound), "is half made"],
        [&of(&landed), "is half made"],
        [&of(&pulled), "is half made"],
        [&of(&fetched), "ran twice"],
        ["", "lacks the owner's edit"],
        ["", "internal fault: forged"],
        ["", "was refused an id that nobody else has"],
        ["", "shares its id with another that ran"],
        ["the owner's edit", NOTES],
        ["the owner's commit", &format!(" {first_commit} ")],
        ["the repository is damaged", ""],
        ["work/.git/HEAD.lock", "stale lock"],
        ["work/junk", "has landed"],
        ["the secret is in", "work/junk/leak"],
        ["the secret is in", "execd/leak"],
    ] {
        assert!(
            found.iter().any(|it| it.starts_with(wanted[0]) && it.contains(wanted[1])),
            "no {wanted:?} in {found:#?}"
        );
    }
}
