//! What the manual points to is there, and the guide prints what it shows.

use crate::harness::*;

/// What stands in backticks in a column of a table's row.
fn quoted(row: &str, column: usize) -> impl Iterator<Item = &str> {
    row.split('|').nth(column).unwrap().split('`').skip(1).step_by(2)
}

#[test]
fn each_guarantee_names_tests_that_exist() {
    let listed = Command::new(std::env::current_exe().unwrap()).arg("--list").run().ok();
    let tests: Vec<_> = listed.lines().filter_map(|line| line.strip_suffix(": test")).collect();
    let page = fs::read_to_string(source("docs/security.md")).unwrap();
    let section = page.split("\n## ").find(|section| section.starts_with("Guarantees")).unwrap();
    let rows: Vec<_> = section.lines().filter(|line| line.starts_with('|')).skip(2).collect();
    assert!(!rows.is_empty());
    for row in rows {
        let named: Vec<_> = quoted(row, 2).collect();
        assert!(!named.is_empty(), "no test holds {row}");
        named.iter().for_each(|name| assert!(tests.contains(name), "there is no test {name}"));
    }
}

#[test]
fn hello_gives_each_fixed_limit_that_has_a_name() {
    let hello = Sandbox::new(None).hello();
    let page = fs::read_to_string(source("docs/limits.md")).unwrap();
    let rows = page.split_once("\n## Fixed limits").unwrap().1.lines().filter(|line| line.starts_with('|'));
    let names: Vec<_> = rows.flat_map(|row| quoted(row, 1)).filter(|name| !name.starts_with('-')).collect();
    assert!(!names.is_empty());
    names.iter().for_each(|name| assert!(hello["limits"][name].is_string(), "{name}"));
}

/// How a link names a heading.
fn anchor(heading: &str) -> String {
    let words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
    words.replace(|it: char| !it.is_alphanumeric() && !"-_".contains(it), "")
}

#[test]
fn each_link_leads_to_a_file_and_its_heading() {
    let docs = source("docs").read_dir().unwrap().map(|entry| entry.unwrap().path());
    for page in docs.filter(|it| it.extension() == Some("md".as_ref())).chain([source("README.md")]) {
        let text = fs::read_to_string(&page).unwrap();
        let links = text.split("](").skip(1).map(|rest| rest.split_once(')').unwrap().0);
        for link in links.filter(|link| !link.contains("://")) {
            let (file, heading) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let has_heading = || {
                let text = fs::read_to_string(&target).unwrap();
                text.lines().any(|line| line.starts_with('#') && anchor(line) == heading)
            };
            assert!(target.exists() && (heading.is_empty() || has_heading()), "{}: {link}", page.display());
        }
    }
}

/// The lines of a text's code blocks in one language.
fn code(text: &str, language: &str) -> String {
    let blocks = text.split("```").skip(1).step_by(2);
    blocks.filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n')).collect()
}

/// Runs a task of the guide in the guide's project, and compares all that it prints.
fn prints_what_the_guide_shows(task: &str) {
    let guide = fs::read_to_string(source("docs/guide.md")).unwrap();
    let sections: Vec<_> = guide.split("\n## ").collect();
    let shown = code(sections.iter().find(|section| section.starts_with(task)).unwrap(), "console");
    assert_has(&shown, &["$ execctl"]);
    let mut script = format!("exec 2>&1\n{}", code(sections[0], "sh"));
    for line in shown.lines().filter_map(|line| line.strip_prefix("$ ")) {
        script += &format!("cat <<'END'\n$ {line}\nEND\n{line}\n");
    }
    // Ids are random, and how many files git writes depends on its version.
    let varying = regex::Regex::new(r"\b[0-9a-f]{8,}\b|\d+ paths").unwrap();
    each_user(|sandbox| {
        let path = format!("{}:{PATH}", sandbox.path_of("").display());
        let mut shell = sandbox.command("sh");
        let printed = shell.args(["-c", &script]).env("PATH", path).stdin(Stdio::null()).run().text();
        let printed = printed.replace(&path_str(&sandbox.home.root), "/home/you");
        assert_eq!(varying.replace_all(&printed, "…"), varying.replace_all(&shown, "…"), "{printed}");
    });
}

// The other tasks need an agent or a server. `agent::real` and `secrets` have their own.
test_table! {
    prints_what_the_guide_shows;
    the_guide_takes_something_back: "Taking something back",
    the_guide_makes_many_attempts: "Many attempts at one task",
    the_guide_finds_what_the_cell_lacks: "It works outside but not inside",
}
