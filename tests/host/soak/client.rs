//! The work of a soak.

use super::*;

/// How many files each client works on.
const FILES: usize = 24;

type Work = fn(&mut Client<'_>);

/// Each kind of work, and how often in 10,000 it is done.
const MIX: &[(u32, Work)] = &[
    (3000, |it| it.read()),
    (1800, |it| it.stat()),
    (900, |it| it.write()),
    (500, |it| it.edit()),
    (500, |it| it.patch()),
    (700, |it| it.list()),
    (300, |it| it.search()),
    (300, |it| it.make_move_and_remove()),
    (100, |it| it.upload()),
    (600, |it| it.be_refused()),
    (1080, |it| it.replay()),
    (80, |it| it.run()),
    (10, |it| it.drive_a_terminal()),
    (10, |it| it.abandon_a_command()),
    (15, |it| it.ask_git()),
    (40, |it| it.watch()),
    (50, |it| it.reconnect()),
    (5, |it| it.look_back()),
    (3, |it| it.branch()),
    (2, |it| it.rewind_and_fork()),
    (5, |it| it.grant()),
];

/// Works in a directory of its own, and checks each answer against what it knows to be there.
pub struct Client<'a> {
    host: &'a Served,
    wire: Wire,
    random: StdRng,
    dir: String,
    /// The number on each file's first line.
    versions: [u64; FILES],
    pub sent: u64,
    load: &'a Load,
    last_write: Option<(String, Write)>,
    watched: Watch,
}

fn content(version: u64) -> String {
    format!("version {version}\n{}", "Some text that never changes.\n".repeat(30))
}

impl<'a> Client<'a> {
    pub fn new(host: &'a Served, load: &'a Load, number: u64, seed: u64) -> Self {
        let dir = format!("own{number}");
        (0..FILES).for_each(|file| host.tree.write(format!("{dir}/{file}"), content(0)));
        let (wire, random) = (host.connect().to("w"), StdRng::seed_from_u64(seed * CLIENTS + number));
        let watched = Watch { path: dir.clone(), ..Watch::default() };
        Self { host, load, wire, random, dir, versions: [0; FILES], sent: 0, last_write: None, watched }
    }

    pub fn work_until(&mut self, total: u64) {
        // However short the run, it has every kind before the warm-up ends and after.
        MIX.iter().rev().for_each(|(_, work)| work(self));
        let draws: Vec<_> = MIX.iter().flat_map(|&(share, work)| vec![work; share as usize]).collect();
        while self.sent < total {
            draws[self.random.random_range(0..draws.len())](self);
        }
    }

    fn next_id(&mut self) -> String {
        self.sent += 1;
        self.load.actions.fetch_add(1, Relaxed);
        format!("{}-{}", self.dir, self.sent)
    }

    #[track_caller]
    fn call<C: Call>(&mut self, action: C) -> Result<C::Result> {
        self.call_in("", action)
    }

    #[track_caller]
    fn call_in<C: Call>(&mut self, branch: &str, action: C) -> Result<C::Result> {
        let id = self.next_id();
        self.wire.send_request(&Request { branch: branch.into(), ..self.wire.request(&id, action) });
        self.wire.answer::<C>(&id).map(|answer| answer.result)
    }

    /// Some file's path and version.
    fn pick(&mut self) -> (String, u64) {
        let file = self.random.random_range(0..FILES);
        (format!("{}/{file}", self.dir), self.versions[file])
    }

    /// Some file's path and version, which the caller is to raise by one.
    fn pick_to_change(&mut self) -> (String, u64) {
        let file = self.random.random_range(0..FILES);
        self.versions[file] += 1;
        (format!("{}/{file}", self.dir), self.versions[file] - 1)
    }

    fn read(&mut self) {
        let (path, version) = self.pick();
        assert_eq!(self.call(read(&path)).unwrap().data, content(version));
    }

    fn stat(&mut self) {
        let (path, version) = self.pick();
        assert_eq!(self.call(Stat { path, ..Stat::default() }).unwrap().size, content(version).len() as u64);
    }

    fn write(&mut self) {
        let ((path, version), id) = (self.pick_to_change(), self.next_id());
        let action = write(&path, content(version + 1));
        assert!(!self.wire.call_as(&id, action.clone()).unwrap().replayed);
        self.last_write = Some((id, action));
    }

    fn replay(&mut self) {
        let Some((id, action)) = self.last_write.clone() else { return };
        self.sent += 1;
        assert!(self.wire.call_as(&id, action).unwrap().replayed);
    }

    fn edit(&mut self) {
        let (path, version) = self.pick_to_change();
        let (old, new) = (format!("version {version}\n"), format!("version {}\n", version + 1));
        self.call(edit(&path, &old, &new)).unwrap();
    }

    fn patch(&mut self) {
        let (path, old) = self.pick_to_change();
        let hunk = format!("-version {old}\n+version {}\n Some text that never changes.\n", old + 1);
        let diff = format!("--- a/{path}\n+++ b/{path}\n@@ -1,2 +1,2 @@\n{hunk}");
        self.call(patch(diff)).unwrap();
    }

    fn list(&mut self) {
        let list = List { path: self.dir.clone(), recursive: true, ..List::default() };
        assert_eq!(self.call(list).unwrap().entries.len(), FILES);
    }

    fn search(&mut self) {
        let (_, version) = self.pick();
        let search =
            Search { pattern: format!("^version {version}$"), path: self.dir.clone(), ..Search::default() };
        let holding = self.versions.iter().filter(|&&it| it == version).count();
        assert_eq!(self.call(search).unwrap().files.len(), holding);
    }

    fn make_move_and_remove(&mut self) {
        let [from, to] = ["from", "to"].map(|name| format!("{}/{name}{}", self.dir, self.sent));
        self.call(Mkdir { path: format!("{from}/inner"), ..Mkdir::default() }).unwrap();
        self.call(rename(&from, &to)).unwrap();
        assert_eq!(self.call(Remove { path: to, recursive: true, only_if: None }).unwrap().entries, 2);
    }

    /// One upload in four is given up.
    fn upload(&mut self) {
        let (handle, chunk) = (format!("{}-{}", self.dir, self.sent), vec![b'u'; 30_000]);
        let upload = Upload { handle: handle.clone(), data: chunk.clone().into(), ..Upload::default() };
        self.call(upload.clone()).unwrap();
        if self.random.random_ratio(1, 4) {
            self.call(Upload { handle, discard: true, ..Upload::default() }).unwrap();
            return;
        }
        self.call(Upload { offset: chunk.len() as u64, ..upload }).unwrap();
        let source = Source::Upload(Uploaded { handle, hash: blake3::hash(&chunk.repeat(2)).to_string() });
        let (path, content) = (format!("{}.large", self.dir), Some(Content { source: Some(source) }));
        assert_eq!(self.call(Write { path, content, ..Write::default() }).unwrap().size, 60_000);
    }

    fn be_refused(&mut self) {
        let ((path, _), name) = (self.pick(), format!("missing{}", self.sent));
        match self.random.random_range(0..6) {
            0 => refused(self.call(read(&name)), Code::NotFound),
            1 => refused(self.call(show(&name)), Code::NotFound),
            2 => refused(self.call(rename(&name, "anywhere")), Code::NotFound),
            3 => refused(self.call(Exec::default()), Code::InvalidRequest),
            4 => refused(self.call(edit(&path, &name, "")), Code::NoMatch),
            _ => {
                self.sent += 1;
                self.wire.send_packet(&[0xff], SendFlags::empty()).unwrap();
                refused(self.wire.answer::<Read>(""), Code::InvalidRequest)
            }
        };
    }

    fn run(&mut self) {
        let (path, version) = self.pick();
        let result = self.call(Exec { argv: vec!["cat".into(), path], ..Exec::default() }).unwrap();
        assert_eq!(text(&result, false), content(version));
    }

    pub fn drive_a_terminal(&mut self) {
        let command = self.next_id();
        let cat = Exec { tty: true, keep_stdin: true, ..argv(&["cat"]) };
        self.wire.call_as(&command, Exec { detach: true, ..cat }).unwrap();
        self.call(Input { command: command.clone(), data: "hi\n".into(), ..Input::default() }).unwrap();
        self.call(Wait { command: command.clone(), pattern: "hi".into(), ..Wait::default() }).unwrap();
        assert!(self.call(Screen { command: command.clone() }).unwrap().text.starts_with("hi"));
        self.call(kill(&command)).unwrap();
    }

    fn abandon_a_command(&mut self) {
        let command = self.next_id();
        let sleep = argv(&["sleep", "600"]);
        let request = Request { cancel_on_disconnect: true, ..self.wire.request(&command, sleep) };
        self.wire.send_request(&request);
        self.wire.handed_on();
        self.reconnect();
        assert_eq!(self.call(Wait { command, ..Wait::default() }).unwrap().reason(), WaitReason::Ended);
    }

    fn ask_git(&mut self) {
        let paths = vec![self.dir.clone()];
        let changed = self.versions.iter().filter(|&&version| version > 0).count();
        match self.random.random_range(0..4) {
            0 => assert_eq!(self.call(RepoLog::default()).unwrap().commits.len(), 1),
            1 => {
                assert_eq!(self.call(RepoDiff { paths, ..RepoDiff::default() }).unwrap().files.len(), changed)
            }
            2 => {
                let status = self.call(RepoStatus { paths, ..RepoStatus::default() }).unwrap();
                assert_eq!(status.entries.len(), changed);
            }
            _ => {
                let git = Git { args: vec!["branch".into()], ..Git::default() };
                assert_eq!(text(&self.call(git).unwrap(), false), "* main\n");
            }
        }
    }

    fn watch(&mut self) {
        self.watched.cursor = self.call(self.watched.clone()).unwrap().cursor;
    }

    fn reconnect(&mut self) {
        self.wire = self.host.connect().to("w");
        self.call(Hello {}).unwrap();
    }

    fn look_back(&mut self) {
        let name = format!("{}-{}", self.dir, self.sent);
        self.call(Checkpoint { name: name.clone(), delete: false }).unwrap();
        assert!(!self.call(History { limit: 20, ..History::default() }).unwrap().steps.is_empty());
        self.call(Checkpoint { name, delete: true }).unwrap();
    }

    fn create_branch(&mut self, from: &str) -> String {
        let name = format!("{}-{}", self.dir, self.sent);
        self.load.branches.fetch_add(1, Relaxed);
        self.call(CreateBranch { name: name.clone(), from: from.into(), ..CreateBranch::default() }).unwrap();
        name
    }

    /// In a branch, since a rewind in place would take the other client's work back too.
    fn rewind_and_fork(&mut self) {
        let (parent, (path, version)) = (self.create_branch(""), self.pick());
        self.call_in(&parent, Checkpoint { name: "good".into(), delete: false }).unwrap();
        self.call_in(&parent, remove(&path)).unwrap();
        self.call_in(&parent, Rewind { point: "good".into(), ..Rewind::default() }).unwrap();
        let fork = self.create_branch(&parent);
        assert_eq!(self.call_in(&fork, read(&path)).unwrap().data, content(version));
        for name in [fork, parent] {
            self.call(Abort { name, list_changes: false }).unwrap();
        }
    }

    /// Half of the branches are committed, and then undone.
    fn branch(&mut self) {
        let name = self.create_branch("");
        self.call_in(&name, sh(&format!(": > {name}"))).unwrap();
        self.call(Changes { name: name.clone(), ..Changes::default() }).unwrap();
        if self.random.random_bool(0.5) {
            self.call(Commit { name: name.clone(), ..Commit::default() }).unwrap();
            assert!(self.host.tree.has(&name));
            self.call(Undo { name: name.clone(), force: false }).unwrap();
        }
        self.call(Abort { name: name.clone(), list_changes: false }).unwrap();
        assert!(!self.host.tree.has(&name));
    }

    /// Half of the requests are allowed, and then revoked.
    fn grant(&mut self) {
        let (request, wanted) = (self.next_id(), reading(self.host.outside.mkdir(&self.dir)));

        assert_eq!(self.wire.call_as(&request, asking(wanted)).unwrap().result.state(), GrantState::Pending);
        if self.random.random_bool(0.5) {
            self.call(AllowGrant { request: request.clone(), ..AllowGrant::default() }).unwrap();
            self.call(RevokeGrant { request, ..RevokeGrant::default() }).unwrap();
        } else {
            self.call(DenyGrant { request, ..DenyGrant::default() }).unwrap();
        }
    }
}
