//! What a history covers, what it stores, and what it must not store.

use super::place::*;
use crate::harness::*;

/// Whether any file of a history holds this text.
fn is_stored(sandbox: &Sandbox, text: &str) -> bool {
    let find =
        format!("find {} -path '*/history/*' -type f -size -100k 2>/dev/null", sandbox.state().display());
    sandbox.tree.succeeds(&format!("{find} | xargs -r grep -q \"{text}\""))
}

fn stored_bytes(place: &Place) -> usize {
    place.ctl("--json history").json()["history"]["usage"]["bytes"]
        .as_str()
        .map_or(0, |it| it.parse().unwrap())
}

#[test]
fn what_is_too_large_is_named_and_never_replaced() {
    each_user(|sandbox| {
        let place = Place::new(sandbox, "true", false);
        let (file, paths) = (place.limit("history_file_bytes"), place.limit("history_ignored_paths"));
        sandbox.tree.sh(&format!("truncate -s {file} fits; truncate -s {} large other", file + 1));
        sandbox
            .tree
            .sh(&format!("mkdir out src/out; cd out; seq {paths} | xargs touch; echo small >../src/out/x"));
        place.step("one", "rm -r fits large out src; echo more >>other");
        let rewound = place.ctl("rewind --before one");
        let named = ["large", "other", "out"]
            .map(|it| format!("not restored: {it}: it has changed, and history does not"));
        assert_has(&rewound.stderr, &named.each_ref().map(String::as_str));
        assert_eq!(
            sandbox.tree.sh("ls; cat src/out/x; tail -c5 other"),
            "a\nfits\nother\nsrc\nsmall\nmore\n"
        );
        assert_has(&place.ctl("history").stderr, &["not covered: other"]);
    });
}

#[test]
fn ignoring_what_is_covered_does_not_uncover_it() {
    each_user(|sandbox| {
        let place = Place::new(sandbox, "true", false);
        let paths = place.limit("history_ignored_paths");
        place.step(
            "one",
            &format!("echo src >.gitignore; git rm -qr --cached src; cd src; seq {paths} | xargs touch"),
        );
        place.step("two", "rm -r src");
        place.ctl("rewind --before one").ok();
        assert_eq!(sandbox.tree.sh("cat src/b src/c; git status -s"), "b\nc\n");
    });
}

#[test]
fn steps_store_what_they_changed_and_each_content_once() {
    each_place("true", |place| {
        place.sandbox.tree.sh("truncate -s 5G large");
        place.step("start", "true");
        let before = stored_bytes(place);
        for n in 0..10 {
            place.sh(&format!("echo version {} | tee one two", n % 5)).ok();
        }
        assert_eq!(stored_bytes(place) - before, 5 * 4096);
    });
}

#[test]
fn past_the_budget_the_oldest_steps_go_and_a_checkpoint_stays() {
    let sandbox = &Sandbox::new(None);
    let place = Place::new(sandbox, "true", false);
    let (budget, file) = (place.limit("history_bytes"), place.limit("history_file_bytes"));
    place.step("early", "echo early >a");
    place.ctl("checkpoint kept").ok();
    let mut long = place.start("long", "true");
    for n in 0..=budget / file {
        place.step(&format!("step{n}"), &format!("echo {n} | tee a >sparse; truncate -s {file} sparse"));
    }
    long.wait().unwrap();
    assert!(stored_bytes(&place) <= budget);
    assert_has(place.ctl("rewind --before long").refused("not_found"), &["no longer reaches back"]);
    ["early", "step0"]
        .iter()
        .for_each(|point| _ = place.ctl(&format!("rewind {point}")).refused("not_found"));
    place.ctl(&format!("rewind step{}", budget / file - 1)).ok();
    sandbox.restart();
    place.ctl("rewind kept").ok();
    assert_eq!(sandbox.tree.sh("cat a; ls"), "early\na\nsrc\n");
}

#[test]
fn a_hidden_path_is_never_captured() {
    for flags in ["--history --hide .env", "--hide .env --branch b"] {
        each_user(|sandbox| {
            Place::new(sandbox, "echo .env >>.gitignore", false);
            sandbox.tree.write(".env", SECRET);
            sandbox.ctl("--hide .env branch create b").ok();
            sandbox.ctl_sh(&format!("{flags} --id one run"), "echo shown >a").ok();
            sandbox.tree.write_each(&[".env", "src/.env"], format!("{SECRET} again"));
            sandbox.ctl(&format!("{flags} rewind --before one")).ok();
            assert!(!sandbox.ctl(&format!("{flags} history")).ok().contains(".env"));
            assert!(is_stored(sandbox, "shown") && !is_stored(sandbox, SECRET));
        });
    }
}

#[test]
fn a_dropped_path_leaves_every_step_and_is_not_captured_again() {
    each_place("true", |place| {
        place.step("one", "mkdir keys; echo made-up-key-$((1+0)) >keys/k; echo more >>a");
        place.step("two", "echo made-up-key-$((1+1)) >keys/k");
        place.ctl("checkpoint kept").ok();
        assert!(is_stored(place.sandbox, "made-up-key-[0-9]"));
        place.ctl("history drop keys").ok();
        place.sandbox.restart();
        place.step("three", "rm -r keys; mkdir keys; echo made-up-key-$((1+2)) >keys/k");
        assert!(
            !is_stored(place.sandbox, "made-up-key-[0-9]") && !place.ctl("history one").ok().contains("keys")
        );
        assert_has(&place.ctl("rewind --before one").stderr, &["not restored: keys"]);
        assert_eq!(place.sh("cat keys/k; git status -s").ok(), "made-up-key-3\n?? keys/\n");
    });
}

#[test]
fn no_diff_shows_a_login_in_gits_config() {
    each_user(|sandbox| {
        let place = Place::new(sandbox, "true", false);
        place.step("one", "true");
        place.owner("git remote add origin https://me:made-up-token@example.com/r; echo owner >>a");
        let id = place.steps()[0]["id"].as_str().unwrap().to_owned();
        let diff = place.ctl(&format!("history {id} --all")).ok();
        assert!(diff.contains("+owner") && !diff.contains("made-up-token"), "{diff}");
    });
}

#[test]
fn large_files_never_crowd_out_small_ones() {
    let sandbox = &Sandbox::new(None);
    let place = Place::new(sandbox, "true", false);
    // Together these would leave less than 1 MiB of what can be covered.
    let (covered, file) = (place.limit("history_covered_bytes"), place.limit("history_file_bytes"));
    let sizes = format!("$(seq {} | sed 's/.*/{file}/') {}", covered / file - 1, file - (1 << 20));
    sandbox.tree.sh(&format!("n=0; for size in {sizes}; do truncate -s $size data$((n+=1)); done"));
    place.step("one", "seq 150000 >small; cp small twin; echo >>twin");
    assert_has(&place.ctl("rewind --before one").stderr, &["not restored: data"]);
    assert!(!sandbox.tree.has("small") && !sandbox.tree.has("twin"));
}

#[test]
fn what_a_directory_held_while_it_could_not_be_read_is_not_taken_for_new() {
    each_user(|sandbox| {
        let place = Place::new(sandbox, "true", false);
        sandbox.tree.sh("mkdir shut; echo mine >shut/x; chmod 0 shut");
        place.step("one", "chmod 755 shut");
        assert_has(&place.ctl("rewind --before one").stderr, &["not restored: shut"]);
        assert_eq!(sandbox.tree.read("shut/x"), "mine\n");
    });
}
