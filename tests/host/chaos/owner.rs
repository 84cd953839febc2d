//! The person whose checkout it is. They save files and make git commits all along, and note each that succeeded.

use super::round::CLIENTS;
use super::*;

/// Only the owner changes this.
pub const NOTES: &str = "owner/notes";

/// A client adds lines at the top of this, and the owner at the bottom.
pub fn shared_file(client: usize) -> String {
    format!("shared/{client}")
}

#[derive(Default)]
pub struct Done {
    /// Each file, and the line that it gained.
    pub edits: Vec<(PathBuf, String)>,
    /// By subject.
    pub commits: Vec<String>,
}

pub struct Owner {
    pub tree: Tree,
    pub rewound: Tree,
    /// In place, nothing tells who wrote a file while an action ran. Whoever holds this keeps the owner out of `rewound`.
    pub turn: Mutex<()>,
    pub done: Mutex<Done>,
}

impl Owner {
    pub fn new(tree: Tree, rewound: Tree) -> Self {
        Self { tree, rewound, turn: Mutex::default(), done: Mutex::default() }
    }

    /// The lines that `NOTES` has by now.
    pub fn notes(&self) -> Vec<String> {
        let (done, notes) = (self.done.lock().unwrap(), self.tree.path(NOTES));
        done.edits.iter().filter(|it| it.0 == notes).map(|it| it.1.clone()).collect()
    }

    pub fn work(&self, seed: u64, stop: &AtomicBool) {
        let mut random = StdRng::seed_from_u64(seed);
        for line in (0..).take_while(|_| !stop.load(Relaxed)).map(|n| format!("owner-{n}")) {
            match random.random_range(0..10) {
                0 => self.commit(line),
                1 => self.save_by_rename(line),
                2 => self.append(self.tree.path(NOTES), line),
                3..7 => self.append(self.tree.path(shared_file(random.random_range(0..CLIENTS))), line),
                _ => {
                    let file = if random.random_bool(0.5) { NOTES.into() } else { shared_file(0) };
                    if let Ok(_turn) = self.turn.try_lock() {
                        self.append(self.rewound.path(file), line);
                    }
                }
            }
            std::thread::sleep(Duration::from_millis(random.random_range(0..80)));
        }
    }

    fn append(&self, path: PathBuf, line: String) {
        File::options().append(true).open(&path).unwrap().write_all(format!("{line}\n").as_bytes()).unwrap();
        self.done.lock().unwrap().edits.push((path, line));
    }

    fn save_by_rename(&self, line: String) {
        let path = self.tree.path(NOTES);
        self.tree.write("../saved", format!("{}{line}\n", self.tree.read(NOTES)));
        fs::rename(self.tree.path("../saved"), &path).unwrap();
        self.done.lock().unwrap().edits.push((path, line));
    }

    /// It fails while a committer has git's locks. Without `--include` git reads each file twice, and if a change lands
    /// in between, its index and its commit differ.
    fn commit(&self, subject: String) {
        if self
            .tree
            .command("git")
            .words("commit -q --include --allow-empty -m")
            .args([&subject, "owner", "shared"])
            .works()
        {
            self.done.lock().unwrap().commits.push(subject);
        }
    }
}
