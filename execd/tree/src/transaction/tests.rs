//! Every kind of operation, and recovery from every step, on trees described by one line an entry.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};

use execd_proto::{Digest, Reply};
use tempfile::TempDir;

use super::*;
use crate::root::Follow;

struct Scene {
    work: TempDir,
    state: TempDir,
    root: Root,
    /// Crashes leave a journal whose inode numbers are wrong.
    unstable_inodes: bool,
}

impl Scene {
    /// `dir/`, `link->target` or `file=content`.
    fn new(entries: &str) -> Self {
        let (work, state) = (TempDir::new().unwrap(), TempDir::new().unwrap());
        for entry in entries.split_whitespace() {
            match (entry.split_once('='), entry.split_once("->")) {
                (Some((path, content)), _) => fs::write(work.path().join(path), content),
                (_, Some((path, target))) => symlink(target, work.path().join(path)),
                _ => fs::create_dir(work.path().join(entry)),
            }
            .unwrap();
        }
        Self { root: Root::open(work.path()).unwrap(), work, state, unstable_inodes: false }
    }

    fn path(&self, path: &str) -> PathBuf {
        self.work.path().join(path)
    }

    fn tree(&self) -> String {
        let (mut lines, mut dirs) = (Vec::new(), vec![self.path("")]);
        while let Some(dir) = dirs.pop() {
            for entry in fs::read_dir(dir).unwrap().map(|entry| entry.unwrap()) {
                let (path, kind) = (entry.path(), entry.file_type().unwrap());
                let name = path.strip_prefix(&self.work).unwrap().display();
                lines.push(match () {
                    _ if kind.is_dir() => format!("{name}/"),
                    _ if kind.is_file() => format!("{name}={}", fs::read_to_string(&path).unwrap()),
                    _ if kind.is_symlink() => format!("{name}->{}", path.read_link().unwrap().display()),
                    _ => format!("{name}|"),
                });
                dirs.extend(kind.is_dir().then_some(path));
            }
        }
        lines.sort();
        lines.join(" ")
    }

    /// An entry as `new` takes it, `fifo|`, `from>to`, `path@seconds`, `path%mode`, `dir+source` (a new tree with a
    /// copy of `source` in it), `dir#mode` (unlock), or a path after `-` (delete), `~` (prune) or `!` (tree).
    fn transaction(&self, operations: &str) -> Result<Transaction> {
        let mut it = Transaction::default();
        let at = |path: &str| self.root.resolve(path.as_ref(), Follow::Never).unwrap();
        for operation in operations.split_whitespace() {
            let operation = operation.replace("->", "^");
            let sign = operation.find(['=', '^', '|', '>', '@', '%', '-', '~', '!', '+', '#']);
            let Some(sign) = sign else {
                it.put(&at(&operation), New::Directory)?;
                continue;
            };
            let (left, right) = (&operation[..sign], &operation[sign + 1..]);
            let data = right.as_bytes().to_vec();
            match operation.as_bytes()[sign] {
                b'=' => it.put(&at(left), New::File { data: data.into(), mode: NewMode::Keep, like: None }),
                b'^' => it.put(&at(left), New::Symlink(data)),
                b'|' => it.put(&at(left), New::Copy(vec![piece(left, Shape::Fifo)])),
                b'>' => it.put(&at(right), New::Moved(at(left))),
                b'@' => it.set_modified(&at(left), right.parse::<i64>().unwrap() * 1_000_000_000),
                b'%' => it.set_mode(&at(left), u32::from_str_radix(right, 8).unwrap()),
                b'+' => {
                    let root = Root::open(self.work.path()).unwrap().into();
                    let file = Shape::File { root, path: right.into(), size: 1 };
                    let pieces = vec![piece(left, Shape::Directory), piece(&format!("{left}/{right}"), file)];
                    it.put(&at(left), New::Copy(pieces))
                }
                b'#' => {
                    it.unlock_directory(left.as_ref(), u32::from_str_radix(right, 8).unwrap());
                    Ok(())
                }
                b'-' => it.delete(&at(right), Delete::Entry),
                b'~' => it.delete(&at(right), Delete::AndPrune),
                _ => it.delete(&at(right), Delete::Tree),
            }?;
        }
        Ok(it)
    }

    fn open(&self) -> (Journal, Vec<Receipt>) {
        // Each call stands for a new process, so the directory is not locked.
        let dir = Root::open(self.state.path()).unwrap();
        Journal::open(rustix::io::dup(dir).unwrap(), &self.root).unwrap()
    }

    fn commit(&self, operations: &str) -> Result<()> {
        self.transaction(operations)?.commit(&self.root, &mut self.open().0, |_| Ok(((), receipt("id"))))
    }

    /// Makes the first `count` steps and stops dead. Gives how many there are.
    fn crash_after(&self, count: usize, operations: &str) -> usize {
        let (dirs, mut journal) = (&mut Dirs::new(&self.root), self.open().0);
        dirs.may_exchange = !self.unstable_inodes;
        let mut plan = Plan::new(self.transaction(operations).unwrap(), dirs).unwrap();
        plan.names.unstable_inodes = self.unstable_inodes;
        journal.begin(&plan.names).unwrap();
        make_workdirs(&mut plan, &mut journal, dirs).unwrap();
        let (steps, _) = stage::stage(&plan, dirs).unwrap();
        let mut recorded = steps.clone();
        for step in recorded.iter_mut().filter(|_| self.unstable_inodes) {
            match step {
                step::Step::MoveAside(it) => it.inode = 1,
                step::Step::Rmdir(it) => it.inode = 1,
                step::Step::Put(it) => (it.inode, it.replaces) = (1, it.replaces.map(|_| 1)),
                step::Step::Chmod(it) | step::Step::Touch(it) => it.inode = 1,
            }
        }
        journal.prepare(&recorded, receipt("id")).unwrap();
        steps.iter().take(count).for_each(|step| step.make(dirs).unwrap());
        steps.len()
    }

    /// What the journal says of the one action: `None`, or its error code, which is empty for success.
    fn recover(&self) -> Option<String> {
        let reply = self.open().1.pop()?.reply.unwrap();
        Some(reply.error().map(|error| error.code.clone()).unwrap_or_default())
    }
}

fn piece(path: &str, shape: Shape) -> Piece {
    Piece { path: path.into(), shape, mode: 0o750, modified_ns: 5, group: None }
}

fn receipt(id: &str) -> Receipt {
    let reply = Some(Reply { id: id.into(), ..Reply::default() });
    Receipt { id: id.into(), digest: Digest([1; 17]), reply }
}

/// The tree before, the operations, and the tree after.
const CHANGES: &[(&str, &str, &str)] = &[
    ("a=1", "a=2", "a=2"),
    ("a=1 b=1 c=1", "a=2 -b c=2 x/y/z=2", "a=2 c=2 x/ x/y/ x/y/z=2"),
    ("a=1", "-a a/b=2", "a/ a/b=2"),
    ("a/ a/b/ a/b/c=1", "~a/b/c a=2", "a=2"),
    ("a->d d/ d/b=1", "-a a/b=2", "a/ a/b=2 d/ d/b=1"),
    ("a=1 b->a", "a->b b=2 p|", "a->b b=2 p|"),
    ("a/ a/b/ a/b/c=1 k/ k/d=1 k/e=1", "~a/b/c ~k/d", "k/ k/e=1"),
    ("a/ a/b=1", "~a/b a/c=2", "a/ a/c=2"),
    ("a/ a/b=1 a/c/ a/c/d=1", "!a a/c/e=2", "a/ a/c/ a/c/e=2"),
    ("a/ a/b=1 e/", "-a -a/b -e", ""),
    ("a=1 b=2", "a>b b>a", "a=2 b=1"),
    ("a=1 b=2", "a>b", "b=1"),
    ("a=1 b=2 c=3", "a>b c=4", "b=1 c=4"),
    ("a/ a/f=1 b/", "a>b", "b/ b/f=1"),
    ("a/ a/f=1", "a>x/y", "x/ x/y/ x/y/f=1"),
    ("a=1", "a>a/b", "a/ a/b=1"),
    ("a/ a/b=1", "a/b>a", "a=1"),
    ("a=1 b=2 e/", "b+a e+a n+a", "a=1 b/ b/a=1 e/ e/a=1 n/ n/a=1"),
    ("a=1 d/", "a%600 a@5 d/ n/ n%700 n@5 n/f=2", "a=1 d/ n/ n/f=2"),
];

#[test]
fn a_commit_gives_the_new_tree() {
    for (before, operations, after) in CHANGES {
        let scene = Scene::new(before);
        scene.commit(operations).unwrap();
        assert_eq!((&*scene.tree(), scene.recover()), (*after, Some("".into())), "{operations}");
    }
}

#[test]
fn recovery_from_any_step_gives_the_old_tree_or_the_new_and_knows_which() {
    for (before, operations, after) in CHANGES {
        for made in 0.. {
            let scene = Scene::new(before);
            let all = scene.crash_after(made, operations);
            let receipt = scene.recover();
            let wanted = if receipt.is_some() { (*after, Some("".into())) } else { (*before, None) };
            assert_eq!((&*scene.tree(), receipt), wanted, "{operations} after {made} steps");
            assert_eq!(scene.recover(), wanted.1, "{operations} after {made} steps, again");
            if made == all {
                break;
            }
        }
    }
}

#[test]
fn recovery_needs_no_inode_numbers_except_to_tell_whether_entries_were_swapped() {
    let chain = ("a=1 b=2", "a>b b>c", "b=1 c=2");
    for (before, operations, after) in CHANGES.iter().chain([&chain]) {
        for made in 0.. {
            let scene = Scene { unstable_inodes: true, ..Scene::new(before) };
            let all = scene.crash_after(made, operations);
            let wanted = match scene.recover().as_deref() {
                None => before,
                Some("") => after,
                Some(_) if *operations == "a>b b>a" && made == 0 => before,
                Some(_) if *operations == "a>b b>a" && made == all => after,
                Some(code) => panic!("{operations} after {made} steps: {code}"),
            };
            assert_eq!(scene.tree(), *wanted, "{operations} after {made} steps");
            if made == all {
                break;
            }
        }
    }
}

#[test]
fn a_log_without_its_directory_is_emptied_when_all_is_forgotten() {
    let scene = Scene::new("");
    let file = || journal_file(&fs::File::open(&scene.state).unwrap().into()).unwrap();
    let open = || Journal::open(file().into(), &scene.root).unwrap();
    let mut journal = open().0;
    let empty = file().metadata().unwrap().len();
    for id in ["a", "b"] {
        Transaction::default().commit(&scene.root, &mut journal, |_| Ok(((), receipt(id)))).unwrap();
    }
    journal.forget("a");
    journal.compact();
    assert_eq!(scene.open().1.len(), 1);
    journal.forget("b");
    assert_eq!(file().metadata().unwrap().len(), empty);
    Transaction::default().commit(&scene.root, &mut journal, |_| Ok(((), receipt("c")))).unwrap();
    assert_eq!(scene.open().1[0].id, "c");
}

#[test]
fn recovery_keeps_what_someone_changed_in_between() {
    let unknown = || Some("outcome_unknown".to_owned());
    // The operations, the steps made, the file then written, and the outcome.
    for (operations, made, written, tree, verdict) in [
        ("a=2 b=2", 1, "a", "a=9 b=1", unknown()),
        ("a=2 b=2", 1, "b", "a=1 b=9", None),
        ("a=2 b=2", 2, "a", "a=9 b=2", Some("".into())),
        ("n/f=2", 1, "n/g", "a=1 b=1 n/ n/g=9", unknown()),
        ("n+a o=2", 1, "n/a", "a=1 b=1 n/ n/a=9", unknown()),
        ("n+a o=2", 1, "n/g", "a=1 b=1 n/ n/a=1 n/g=9", unknown()),
        ("n=2 o=2", 0, "n", "a=1 b=1 n=9", None),
    ] {
        let scene = Scene::new("a=1 b=1");
        scene.crash_after(made, operations);
        fs::write(scene.path(written), "9").unwrap();
        assert_eq!((scene.recover(), &*scene.tree()), (verdict, tree), "{operations}, then {written}");
    }
}

#[test]
fn recovery_covers_a_second_root_and_locks_directories_again() {
    for made in 0..=3 {
        let (mut scene, git) = (Scene::new(".git=0 a=1 d/"), Scene::new("r=1"));
        scene.root.graft(".git", Root::open(git.work.path()).unwrap());
        assert_eq!(scene.crash_after(made, ".git/r=2 a=2 d/n=2 d#500"), 3);
        let wanted = match scene.recover() {
            Some(_) => [".git=0 a=2 d/ d/n=2", "r=2"],
            None => [".git=0 a=1 d/", "r=1"],
        };
        assert_eq!([scene.tree(), git.tree()], wanted, "after {made} steps");
        assert_eq!(scene.path("d").metadata().unwrap().mode() & 0o777, 0o500);
        scene.commit("d%700").unwrap();
    }
}

#[test]
fn recovery_ends_although_a_graft_is_gone() {
    for made in 0..=2 {
        let (mut scene, tools) = (Scene::new("a=1"), Scene::new("r=1"));
        scene.root.graft(crate::path::outside_name("/t".as_ref()), Root::open(tools.work.path()).unwrap());
        assert_eq!(scene.crash_after(made, "\0t/r=2 a=2"), 2);
        scene.root = Root::open(scene.work.path()).unwrap();
        assert!(!scene.root.reaches("\0t/r".as_ref()) && scene.root.look("\0t".as_ref()).unwrap().is_none());
        let wanted = match scene.recover().as_deref() {
            None => &["a=1"][..],
            Some("") => &["a=2"],
            Some(_) => &["a=1", "a=2"],
        };
        assert!(wanted.contains(&&*scene.tree()), "after {made} steps: {}", scene.tree());
        scene.commit("a=3").unwrap();
    }
}

#[test]
fn a_file_that_cannot_be_put_back_is_kept_under_a_visible_name() {
    let scene = Scene::new("a=1 b=2");
    scene.crash_after(1, "-a b=3");
    fs::write(scene.path("a"), "9").unwrap();
    assert_eq!(scene.recover().unwrap(), "outcome_unknown");
    let tree = scene.tree();
    assert!(tree.starts_with("a=9 b=2 execd-rescued-") && tree.ends_with("=1"), "{tree}");
}

#[test]
fn a_path_that_changed_since_it_was_resolved_takes_the_whole_commit_back() {
    // The first is found by a step that fails, and the second before any step.
    for (operations, written, tree) in
        [("a=2 -b d/e=2 z=2", "z", "a=1 b=1 z=99"), ("a=2 b=2", "b", "a=1 b=99")]
    {
        let scene = Scene::new("a=1 b=1");
        let transaction = scene.transaction(operations).unwrap();
        fs::write(scene.path(written), "99").unwrap();
        let error =
            transaction.commit(&scene.root, &mut scene.open().0, |_| Ok(((), receipt("id")))).unwrap_err();
        assert!(error.is(Code::Conflict) && error.effect() == execd_proto::Effect::None, "{error}");
        assert_eq!((&*scene.tree(), scene.recover()), (tree, None));
    }
}

#[test]
fn operations_that_do_not_fit_are_refused() {
    for (operations, code) in [
        ("a=2 ./a=3", Code::InvalidRequest),
        ("d>d/e", Code::InvalidRequest),
        ("n=2 a/b=2", Code::WrongType),
        ("n=2 n/b=2", Code::WrongType),
        ("n=2 d=2", Code::Exists),
        ("n=2 -d", Code::Exists),
        ("n=2 -x", Code::NotFound),
        ("!.", Code::Denied),
    ] {
        let scene = Scene::new("a=1 d/ d/f=1");
        let checked = scene.transaction(operations).and_then(|it| it.check(&scene.root));
        assert!(checked.unwrap_err().is(code), "{operations}");
        assert!(scene.commit(operations).unwrap_err().is(code), "{operations}");
        assert_eq!((&*scene.tree(), scene.recover()), ("a=1 d/ d/f=1", None));
    }
}

#[test]
fn modes_and_times_are_set_last_and_never_set_id() {
    let scene = Scene::new("a=1");
    scene.commit("a%6711 a@5 d/ d%2555 d@7 d/f=1 d/f@9 l->a l@11 l%600").unwrap();
    let facts =
        |path| scene.path(path).symlink_metadata().map(|it| (it.mode() & 0o7777, it.mtime())).unwrap();
    assert_eq!([facts("a"), facts("d"), facts("l")], [(0o711, 5), (0o555, 7), (0o777, 11)]);
    assert_eq!(facts("d/f").1, 9);
    scene.commit("d%755").unwrap();
}

#[test]
fn a_log_that_ends_anywhere_gives_only_whole_receipts() {
    let scene = Scene::new("");
    scene.commit("a=1").unwrap();
    let path = scene.state.path().join("journal");
    let log = fs::read(&path).unwrap();
    for length in 0..=log.len() {
        fs::write(&path, &log[..length]).unwrap();
        assert_eq!(scene.recover().is_some(), length == log.len());
    }
}

#[test]
fn a_commit_that_version_1_left_is_ended() {
    let name = |n: u8| format!(".execd-{n:024}").into_bytes();
    for (made, tree) in [(0, "a=1 b=1"), (1, "a=1 b=1"), (2, "a=2 b=2")] {
        // It worked beside each file, and renamed over it once that had a second link.
        let scene = Scene::new("a=1 b=1");
        let (mut names, mut steps) = (journal::Names::default(), Vec::new());
        for (n, to) in [(0, "a"), (1, "b")] {
            let (from, backup) = (name(n), name(n + 2));
            let [new, link] = [&from, &backup].map(|it| scene.path(str::from_utf8(it).unwrap()));
            fs::write(&new, "2").and_then(|()| fs::hard_link(scene.path(to), &link)).unwrap();
            let [inode, old] = [&new, &link].map(|it| it.metadata().unwrap().ino());
            if n < made {
                fs::rename(new, scene.path(to)).unwrap();
            }
            names.staged.push(from.clone());
            names.backups.push(backup.clone());
            let (to, hash, replaces) = (to.into(), blake3::hash(b"2").as_bytes().into(), Some(old));
            let put = put::Put { from, to, inode, hash, replaces, backup, ..Default::default() };
            steps.push(step::Step::Put(put));
        }
        let mut journal = scene.open().0;
        journal.begin(&names).and_then(|()| journal.prepare(&steps, receipt("id"))).unwrap();
        drop(journal);
        let log = scene.state.path().join("journal");
        fs::write(&log, [b"execd journal 1\n", &fs::read(&log).unwrap()[16..]].concat()).unwrap();
        assert_eq!((scene.recover().is_some(), &*scene.tree()), (made == 2, tree));
    }
}

#[test]
fn a_write_to_what_was_displaced_takes_the_commit_back_after_a_crash_too() {
    for (operations, steps) in [("a=2 b=2", 2), ("-a b=2", 2), ("b>a", 2)] {
        let scene = Scene::new("a=1 b=1");
        let kept = fs::File::open(scene.path("a")).unwrap();
        assert_eq!(scene.crash_after(steps, operations), steps);
        fs::write(format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&kept)), "99").unwrap();
        assert_eq!((scene.recover(), &*scene.tree()), (None, "a=99 b=1"), "{operations}");
    }
}

#[test]
fn a_journal_of_another_version_is_refused() {
    let scene = Scene::new("");
    fs::write(scene.state.path().join("journal"), "execd journal 3\n").unwrap();
    assert!(Journal::open(fs::File::open(&scene.state).unwrap().into(), &scene.root).is_err());
}

#[test]
fn the_replies_that_outlast_a_restart_are_bounded_in_bytes() {
    for extra in [0, 1] {
        let scene = Scene::new("");
        let mut journal = scene.open().0;
        let mut commit = |id: &str, padding: usize| {
            let reply = Some(Reply { id: "r".repeat(padding), ..Reply::default() });
            let receipt = Receipt { reply, ..receipt(id) };
            Transaction::default().commit(&scene.root, &mut journal, |_| Ok(((), receipt))).unwrap();
        };
        // A record's header, then the id, the digest, and the tags and lengths around the padding.
        let (half, around) = (KEPT_REPLY_BYTES / 2, 14 + 3 + 19 + 2 * 5);
        commit("a", half - around);
        commit("b", half - around + extra);
        drop(journal);
        let kept: Vec<_> = scene.open().1.iter().map(|it| it.reply.is_some()).collect();
        assert_eq!(kept, [extra == 0, true]);
    }
}

#[test]
fn compaction_keeps_every_id_not_forgotten_and_the_newest_replies() {
    let scene = Scene::new("");
    let mut journal = scene.open().0;
    for id in 0..KEPT_REPLIES + 2 {
        let receipt = receipt(&id.to_string());
        Transaction::default().commit(&scene.root, &mut journal, |_| Ok(((), receipt))).unwrap();
    }
    let size = || scene.state.path().join("journal").metadata().unwrap().len();
    let before = size();
    journal.forget("0");
    journal.compact();
    assert!(size() < before);
    let receipts = scene.open().1;
    let oldest: Vec<_> = receipts[..2].iter().map(|it| (&*it.id, it.reply.is_some())).collect();
    assert_eq!((receipts.len(), &oldest[..]), (KEPT_REPLIES + 1, &[("1", false), ("2", true)][..]));
    journal.forget("2");
    assert!(scene.open().1.iter().all(|it| it.id != "2"));
}
