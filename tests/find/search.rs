use std::fmt::Write;

use super::*;

/// The result as `rg -n` prints it.
fn printed(result: &SearchResult) -> String {
    let mut text = String::new();
    for SearchFile { path, lines } in &result.files {
        for line in lines {
            let mark = if line.context { '-' } else { ':' };
            writeln!(text, "{path}{mark}{}{mark}{}", line.number, line.text).unwrap();
        }
    }
    text
}

async fn found(daemon: &Daemon, search: Search) -> String {
    printed(&daemon.all(search).await.unwrap())
}

#[tokio::test]
async fn results_are_ripgreps_over_many_pages() {
    let daemon = Daemon::start();
    skip_unless!(installed("rg"));
    let random = &mut StdRng::seed_from_u64(7);
    let words = ["alpha", "Alpha", "beta", "alphabet", "a.b", "aXb", "naïve", "", "some more filling"];
    for n in 0..120 {
        let dir = ["", "src/", "src/gen/", "src-b/", "build/", ".github/", "docs/x/"].choose(random).unwrap();
        let extension = ["rs", "md", "log", "tmp"].choose(random).unwrap();
        let length = if n % 40 == 0 { 9000 } else { random.random_range(0..60) };
        let mut word = || *words.choose(random).unwrap();
        let lines: Vec<_> = (0..length).map(|_| format!("{} {}", word(), word())).collect();
        daemon.tree.write(format!("{dir}f{n}.{extension}"), lines.join("\n"));
    }
    daemon.tree.git(&["init", "-q"]);
    daemon.tree.write(".git/info/exclude", "*.tmp\n");
    daemon.tree.write(".gitignore", "/build/\n*.log\n");
    daemon.tree.write("src/.gitignore", "!*.log\n/gen/*.md\n");
    daemon.tree.write("docs/.ignore", "*.rs\n");
    for (flags, search) in [
        (&["alpha"][..], search("alpha")),
        (&["^b.*[ae]$"], search("^b.*[ae]$")),
        (&["-F", "a.b"], Search { literal: true, ..search("a.b") }),
        (&["-i", "NAÏVE"], Search { case: SearchCase::Insensitive.into(), ..search("NAÏVE") }),
        (&["-Sw", "alpha"], Search { case: SearchCase::Smart.into(), word: true, ..search("alpha") }),
        (&["-B3", "-A2", "beta b"], Search { before: 3, after: 2, ..search("beta b") }),
        (&["-A100", "beta b"], Search { after: 100, ..search("beta b") }),
        (&["-g!*.md", "beta"], Search { globs: strings(&["!*.md"]), ..search("beta") }),
        (&["--no-ignore", "beta"], Search { include_ignored: true, ..search("beta") }),
        (&["beta", "src"], Search { path: "src".into(), ..search("beta") }),
        (&["beta", "build"], Search { path: "build".into(), ..search("beta") }),
    ] {
        let mut rg = daemon.tree.command("rg");
        rg.words("-n --sort=path --hidden -g!.git --no-context-separator").args(flags);
        let wanted = String::from_utf8(rg.run().stdout).unwrap();
        let got = found(&daemon, search).await;
        let differs = got.lines().zip(wanted.lines()).find(|(got, wanted)| got != wanted);
        assert!(!wanted.is_empty() && got == wanted, "{flags:?}: {differs:?}");
    }
}

#[tokio::test]
async fn a_file_of_many_pages_gives_each_line_once_in_any_encoding() {
    let daemon = Daemon::start();
    let line = |n: usize| format!("{} {n:050}", if n % 7 == 1 { "hit" } else { "é" });
    let text: String = (1..=7000).map(|n| line(n) + "\r\n").collect();
    let utf16: Vec<_> = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let wanted = (1..7000).filter(|n| n % 7 <= 3);
    let wanted: String =
        wanted.map(|n| format!("f{0}{n}{0}{1}\n", if n % 7 == 1 { ':' } else { '-' }, line(n))).collect();
    for content in [text.clone().into_bytes(), format!("\u{feff}{text}").into_bytes(), utf16] {
        daemon.tree.write("f", content);
        let hits = Search { before: 1, after: 2, ..search("^hit.*[0-9]$") };
        assert!(!daemon.call(hits.clone()).await.unwrap().cursor.is_empty());
        assert!(found(&daemon, hits).await == wanted);
        assert_eq!(found(&daemon, search("^$")).await, "");
    }
}

#[tokio::test]
async fn what_is_skipped_is_counted_once_over_all_pages() {
    let daemon = Daemon::with_files(&[(".gitignore", "*.log\n")]);
    for n in 0..100 {
        daemon.tree.write(format!("{n}/a.log"), "needle\n");
        daemon.tree.write(format!("{n}/b.bin"), "needle\n\0");
        daemon.tree.write(format!("{n}/c.txt"), format!("needle {n:01000}\n").repeat(5));
        daemon.tree.symlink(format!("{n}/d"), "c.txt");
        fifo(&daemon.tree, &format!("{n}/.gitignore"));
    }
    daemon.tree.write(STAGED, "needle\n");
    let result = daemon.all(search("needle")).await.unwrap();
    assert_eq!(printed(&result).lines().count(), 500);
    let reasons = [SkipReason::Ignored, SkipReason::Binary, SkipReason::Symlink, SkipReason::Special];
    assert_eq!(counts(&result.skipped), reasons.map(|reason| (reason, 100)));
    let paths = daemon.all(Search { paths_only: true, ..search("needle") }).await.unwrap().files;
    assert!(paths.len() == 100 && paths.iter().all(|file| file.lines.is_empty()));
}

#[tokio::test]
async fn a_long_line_is_cut_around_its_match_and_a_huge_one_is_reported() {
    let daemon = Daemon::start();
    let shown = limit(&daemon, "search_shown_line_bytes").await;
    daemon.tree.write("a", "needle".to_owned() + &"x".repeat(shown - 6));
    daemon.tree.write("b", "€".repeat(9000) + "needle" + &"€".repeat(9000));
    daemon
        .tree
        .write("c", "needle\n".to_owned() + &"x".repeat(limit(&daemon, "search_line_bytes").await + 1));
    let result = daemon.all(search("needle")).await.unwrap();
    let lines: Vec<_> = result.files.iter().map(|file| &file.lines[0]).collect();
    assert_eq!(lines.iter().map(|line| line.cut).collect::<Vec<_>>(), [false, true, false]);
    assert!(lines[1].text.len() <= shown && lines[1].text.trim_matches('€') == "needle");
    assert_eq!(counts(&result.skipped), [(SkipReason::LongLine, 1)]);
}

#[tokio::test]
async fn ignore_files_are_not_read_through_links_or_past_their_limit_or_into_another_repository() {
    let daemon = Daemon::start();
    let most = limit(&daemon, "ignore_file_bytes").await;
    daemon.outside.write("rules", "*\n");
    daemon.outside.write(".gitignore", "*\n");
    daemon.tree.symlink("linked/.gitignore", "../../rules");
    daemon.tree.write("full/.gitignore", "f\n".to_owned() + &"#".repeat(most - 2));
    daemon.tree.write("over/.gitignore", "f\n".to_owned() + &"#".repeat(most - 1));
    daemon.tree.write("nested/.gitignore", "{".repeat(100_000) + &"}".repeat(100_000));
    daemon.tree.write(".gitignore", "repo/f\n");
    daemon.tree.write("repo/.git/f", "needle");
    for dir in ["linked", "full", "over", "nested", "repo"] {
        daemon.tree.write(format!("{dir}/f"), "needle");
    }
    let result = daemon.all(search("needle")).await.unwrap();
    let paths: Vec<_> = result.files.iter().map(|file| &file.path).collect();
    assert_eq!(paths, ["linked/f", "nested/f", "over/f", "repo/f"]);
    assert!(counts(&result.skipped).contains(&(SkipReason::IgnoreFile, 1)));
}

#[tokio::test]
async fn a_directory_that_ignores_all_that_it_holds_is_searched_when_it_is_named() {
    let daemon = Daemon::with_files(&[
        (".gitignore", "lib/\nout/*\n!.gitkeep\n"),
        (".venv/.gitignore", "# made by uv\r\n*"),
        ("own/.gitignore", "/*\n!/src\n"),
    ]);
    let (package, built, source) = (".venv/lib/p/a.py", "out/b", "own/src/c");
    daemon.tree.write_each(&[package, built, "out/.gitkeep", source, "own/target/d"], "needle");
    for (path, wanted) in [
        (".venv", &[package][..]),
        (".venv/lib/p", &[package]),
        ("out", &["out/.gitkeep", built]),
        ("own", &[source]),
        ("", &["out/.gitkeep", source]),
    ] {
        let found = daemon.all(Search { path: path.into(), ..search("needle") }).await.unwrap().files;
        assert_eq!(found.iter().map(|file| &file.path).collect::<Vec<_>>(), wanted, "{path}");
        let list = List { path: path.into(), recursive: true, skip_ignored: true, ..List::default() };
        let listed = daemon.all(list).await.unwrap().entries;
        assert!(wanted.iter().all(|path| listed.iter().any(|entry| entry.path == *path)), "{path}");
    }
}

#[tokio::test]
async fn a_pattern_that_cannot_be_run_is_refused() {
    let daemon = Daemon::start();
    let (longest, context) =
        (limit(&daemon, "search_pattern_bytes").await, limit(&daemon, "search_context_lines").await);
    daemon.call(Search { after: context as u32, ..search(&"a".repeat(longest)) }).await.unwrap();
    refused(daemon.call(search(&"a".repeat(longest + 1))).await, Code::TooLarge);
    let nested = "(".repeat(5000) + &")".repeat(5000);
    let patterns = ["(", "a\nb", "((a{1000}){1000}){1000}", &nested].map(search);
    let others = [Search { before: context as u32 + 1, ..search("a") }, Search { case: 9, ..search("a") }];
    for search in patterns.into_iter().chain(others) {
        refused(daemon.call(search).await, Code::InvalidRequest);
    }
}

#[test]
fn when_every_match_is_ignored_the_answer_says_how_many_paths_and_how_to_include_them() {
    each_user(|sandbox| {
        sandbox.tree.write(".gitignore", "dist\n*.log\n");
        sandbox.tree.write("dist/app.js", "needle\n");
        sandbox.tree.write("run.log", "needle\n");
        let ran = sandbox.ctl("search needle");
        assert_eq!(ran.ok(), "");
        let said = "no matches\nskipped 2 ignored paths (dist, …). Add --include-ignored to search them.\n";
        assert_eq!(ran.stderr, said);
        let skipped = &sandbox.ctl("search needle --json").json()["search"]["skipped"][0];
        assert!(skipped["count"] == "2" && skipped["next"].is_string(), "{skipped}");
        assert_eq!(sandbox.ctl("search needle -l --include-ignored").ok(), "dist/app.js\nrun.log\n");
        assert_eq!(sandbox.ctl("search -n needle run.log").ok(), "run.log:1:needle\n");
    });
}

#[test]
fn search_prints_context_escapes_text_and_owns_up_to_what_it_cannot_read() {
    each_user(|sandbox| {
        sandbox.tree.write("a", "1\nNeedle\x1b[2J\n3\n4\n5\nneedle\n");
        let ran = sandbox.ctl("search -i --context 1 needle");
        assert_eq!(ran.ok(), "a-1-1\na:2:Needle\\u{1b}[2J\na-3-3\n--\na-5-5\na:6:needle\n");
        if !sandbox.is_roots() {
            sandbox.tree.write("closed/b", "needle");
            sandbox.tree.chmod("closed", 0);
            sandbox.tree.chmod("a", 0);
            assert!(sandbox.ctl("search needle").stderr.contains("skipped 2 unreadable paths"));
            sandbox.ctl("search needle closed").refused("denied");
            sandbox.ctl("search needle a").refused("denied");
        }
    });
}
