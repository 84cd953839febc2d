//! Which of the owner's directories are toolchains. Commands see what these need, and nothing else of the real home.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use execd_proto::env::{CERTIFICATES, JAVA_OPTIONS, TRUST_STORE};

use crate::{ResolvedPolicy, tool_settings};

/// The most directories, and the most single files, that a cell shows because the owner's PATH or CA variables lead
/// there.
pub const MAX_DIRECTORIES: usize = 32;
pub const MAX_FILES: usize = 512;

struct Known {
    /// Its usual place under the home directory, or empty.
    usual: &'static str,
    /// The variable that moves it, or empty.
    variable: &'static str,
    shows: Shows,
    is_cache: bool,
}

/// What a toolchain needs in order to run: directories, each with paths beneath it. Nothing else is shown.
///
/// A name may have one `*`, and [`PROGRAMS`] stands for any program or symlink. A directory is shown whole unless paths
/// beneath it are named too. A path after `!` is never shown, not even in the moment after it appears.
pub type Shows = &'static [(&'static str, &'static str)];

pub const PROGRAMS: &str = "PROGRAMS";

const fn known(usual: &'static str, variable: &'static str, shows: Shows) -> Known {
    Known { usual, variable, shows, is_cache: false }
}

const fn cache(usual: &'static str, variable: &'static str, shows: Shows) -> Known {
    Known { usual, variable, shows, is_cache: true }
}

const NODE: &str = "bin include lib share !etc";
/// An installation of Python, or an environment of conda's.
const PYTHON: &str = "bin sbin condabin include lib* share man shell ssl etc conda-meta compiler_compat *-linux-gnu \
    targets nvvm go pyvenv.cfg !pip.conf !.condarc !condarc !etc/npmrc !conda-meta/state !etc/conda/activate.d/env_vars.sh";
const VENV: &str = "bin include lib* share etc pyvenv.cfg !pip.conf";
const CONDA: Shows = &[("", PYTHON), ("envs/*", PYTHON), ("", "pkgs !pkgs/urls !pkgs/urls.txt !pkgs/cache")];
const PIPX: Shows = &[("", "shared py"), ("venvs/*", VENV)];
const GEMS: &str =
    "ruby jruby truffleruby bin build_info cache doc extensions gems plugins specifications specs";
const FNM: Shows = &[("", "fnm aliases"), ("node-versions/*/installation", NODE)];
const GO: Shows = &[("", "VERSION api bin doc go.env lib misc pkg src test")];
const JDK: Shows = &[(
    "",
    "bin conf include jmods jre languages legal lib man release tools !conf/management/jmxremote.password",
)];

/// Installations that the PATH may lead to, wherever they are. Each is known by a path that only it has.
#[rustfmt::skip]
pub const INSTALLATIONS: &[(&str, Shows)] = &[
    ("Cellar", &[("", "bin sbin include lib lib64 share opt Caskroom Cellar Homebrew etc/ca-certificates etc/fonts \
        etc/ld.so.* etc/openssl* etc/ssl")]),
    ("conda-meta", CONDA),
    ("pyvenv.cfg", &[("", VENV), ("bin", "!postactivate")]),
    ("bin/pydoc3", &[("", PYTHON)]),
    ("lib/node_modules", &[("", NODE)]),
    ("include/node", &[("", NODE)]),
    ("pkg/tool", GO),
    ("lib/jrt-fs.jar", JDK),
    ("bin/m2.conf", &[("", "bin boot lib conf/logging")]),
    ("lib/std/std.zig", &[("", "zig lib")]),
    ("bin/gradle", &[("", "bin lib")]),
];
/// The directories that any other installation may have. One with another is taken for a project, or for documents.
pub const PREFIX_DIRECTORIES: &str = "bin sbin include lib lib32 lib64 libexec share etc var conf doc docs man info \
    licenses plugins";
pub const PREFIX: Shows = &[("", "bin/PROGRAMS sbin/PROGRAMS include lib lib32 lib64 libexec plugins share")];
/// What is shown of any other directory on the PATH.
pub const ONLY_PROGRAMS: Shows = &[("", PROGRAMS)];
/// A directory that has one of these is a project, where some cell may write.
pub const PROJECT_MARKS: &str = ".git .hg .jj .svn package.json pyproject.toml setup.py Cargo.toml go.mod pom.xml \
    build.gradle build.gradle.kts Gemfile Makefile CMakeLists.txt";

#[rustfmt::skip]
const KNOWN: &[Known] = &[
    cache(".cargo", "CARGO_HOME", &[("", "bin env git registry .crates* config config.toml !credentials !credentials.toml")]),
    known(".rustup", "RUSTUP_HOME", &[("", "settings.toml toolchains/* update-hashes/* */bin */lib")]),
    known(".pyenv", "PYENV_ROOT", &[
        ("", "bin completions libexec plugins pyenv.d shims version"),
        ("versions/*", PYTHON),
        ("versions/*/envs/*", PYTHON),
    ]),
    known("", "VIRTUAL_ENV", &[("", VENV), ("bin", "!postactivate")]),
    known("", "CONDA_PREFIX", CONDA),
    known("miniconda3", "", CONDA),
    known("miniforge3", "", CONDA),
    known("anaconda3", "", CONDA),
    known(".local/bin", "", &[("", "!.env*")]),
    known(".local/lib", "", &[]),
    known(".local/pipx", "", PIPX),
    known(".local/share/pipx", "PIPX_HOME", PIPX),
    known(".local/share/uv", "", &[("", "python !credentials"), ("tools/*", VENV)]),
    known("", "UV_TOOL_DIR", &[("*", VENV)]),
    known("", "UV_PYTHON_INSTALL_DIR", &[("*", PYTHON)]),
    known(".local/share/pypoetry", "POETRY_HOME", &[("", "bin VERSION python/*"), ("venv", VENV)]),
    cache(".cache/pypoetry", "POETRY_CACHE_DIR", &[("", "artifacts virtualenvs"), ("virtualenvs/*", "!pip.conf !src")]),
    known(".local/share/mise", "MISE_DATA_DIR", &[
        ("", "plugins shims installs/* installs/node/.mise* installs/python/.mise*"),
        ("installs/node/*", NODE),
        ("installs/python/*", PYTHON),
    ]),
    cache(".local/share/pnpm", "PNPM_HOME", &[("", "PROGRAMS .tools bin global nodejs_current store"), ("nodejs/*", NODE)]),
    known(".nvm", "NVM_DIR", &[("", "alias bash_completion current nvm-exec nvm.sh !.npmrc"), ("versions/*/*", NODE)]),
    known(".local/share/fnm", "FNM_DIR", FNM),
    known(".fnm", "", FNM),
    cache(".cache/node/corepack", "COREPACK_HOME", &[("", "lastKnownGood.json v* npm pnpm yarn")]),
    // Beside the browsers are the profiles of Playwright's MCP server, with their cookies.
    cache(".cache/ms-playwright", "PLAYWRIGHT_BROWSERS_PATH", &[("", "android-* chromium* ffmpeg-* firefox-* webkit-*")]),
    cache(".cache/puppeteer", "PUPPETEER_CACHE_DIR", &[("", "chrom* firefox")]),
    cache(".cache/Cypress", "", &[("*", "Cypress binary_state.json")]),
    known(".npm-global", "", &[("", NODE)]),
    known(".volta", "VOLTA_HOME", &[("", "bin layout.* tools/* tools/image/*"), ("tools/image/node/*", NODE)]),
    cache(".bun", "BUN_INSTALL", &[("", "bin install/cache"), ("install/global", "node_modules package.json")]),
    known(".deno", "DENO_INSTALL", &[("", "bin env")]),
    cache("go", "GOPATH", &[("", "bin pkg/mod pkg/sumdb !pkg/mod/cache/vcs !src")]),
    cache("", "GOMODCACHE", &[("", "!cache/vcs")]),
    known("", "GOROOT", GO),
    known("", "JAVA_HOME", JDK),
    known(".sdkman", "SDKMAN_DIR", &[
        ("", "bin candidates contrib etc/config ext libexec src var"),
        ("candidates", "!maven/*/conf/settings.xml !gradle/*/gradle.properties !gradle/*/init.d"),
    ]),
    cache(".m2", "", &[("", "repository toolchains.xml wrapper !settings.xml !settings-security.xml")]),
    cache(".gradle", "GRADLE_USER_HOME", &[("", "caches/modules-* jdks wrapper !gradle.properties !develocity !enterprise")]),
    known(".rbenv", "RBENV_ROOT", &[
        ("", "bin completions libexec plugins rbenv.d shims version"),
        ("versions/*", "bin include lib share !etc"),
    ]),
    known(".gem", "GEM_HOME", &[("", GEMS), ("", "bundler !credentials")]),
    known(".asdf", "ASDF_DATA_DIR", &[
        ("", "asdf.* bin completions lib libexec plugins shims version.txt installs/*"),
        ("installs/nodejs/*", NODE),
        ("installs/python/*", PYTHON),
    ]),
    known(".ghcup", "", &[("", "bin db env ghc hls share")]),
    known(".opam", "OPAMROOT", &[
        ("", "config opam-init/* plugins/* repo/* !log !download-cache"),
        ("*", "bin doc etc lib man sbin share .opam-switch !.opam-switch/build !.opam-switch/sources"),
    ]),
];

/// Variables that choose among installed versions.
const SELECTORS: &[&str] = &["RUSTUP_TOOLCHAIN", "PYENV_VERSION", "RBENV_VERSION", "GOTOOLCHAIN"];
/// Variables that say where the owner's git config is.
const GIT_CONFIG: &[&str] = &["GIT_CONFIG_GLOBAL", "XDG_CONFIG_HOME"];

/// Whether a variable of the owner's shapes their cell. No other is kept.
pub fn shapes_cell(name: &str) -> bool {
    let moves_one = !name.is_empty() && KNOWN.iter().any(|it| it.variable == name);
    moves_one || ["HOME", "PATH"].contains(&name) || SELECTORS.contains(&name) || is_only_read(name)
}

/// Whether a variable only tells the scan where to look. It is not among those that every command starts with.
pub fn is_only_read(name: &str) -> bool {
    GIT_CONFIG.contains(&name) || (names_paths(name) && name != "PATH") || tool_settings::moves_one(name)
}

/// Whether a variable names paths to show. Such a one comes with each command.
pub fn names_paths(name: &str) -> bool {
    name == "PATH" || CERTIFICATES.contains(name) || JAVA_OPTIONS.contains(name)
}

/// Each absolute path in such variables, after the variable's name.
pub fn named_paths(env: &BTreeMap<String, String>) -> impl Iterator<Item = (&str, &str)> {
    let lists = env.iter().filter(|(name, _)| names_paths(name));
    let paths = lists.flat_map(|(name, list)| {
        let (separator, start) = if JAVA_OPTIONS.contains(name) { (' ', TRUST_STORE) } else { (':', "") };
        list.split(separator).filter_map(move |path| Some((&**name, path.strip_prefix(start)?)))
    });
    paths.filter(|(_, path)| path.starts_with('/') && path.len() < 1024 && !path.contains('\0'))
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Toolchain {
    pub path: PathBuf,
    /// Empty if it holds only programs and libraries, and is shown whole.
    pub shows: Shows,
    /// A variable named it.
    pub moved: bool,
    /// It holds downloaded packages, so the owner and a command may each make the same directory in it.
    pub is_cache: bool,
}

/// Where this owner's toolchains would be. Most will not exist.
pub fn candidates(policy: &ResolvedPolicy) -> Vec<Toolchain> {
    let mut found: Vec<Toolchain> = Vec::new();
    for known in KNOWN {
        let usual = (!known.usual.is_empty()).then(|| policy.home.join(known.usual));
        let moved = policy.env.get(known.variable).map(|path| policy.unalias(Path::new(path)));
        for (path, moved) in usual.zip(Some(false)).into_iter().chain(moved.zip(Some(true))) {
            let already_writable = policy.writable_trees().any(|dir| path.starts_with(dir));
            if !already_writable && is_narrow(&path, policy) && found.iter().all(|it| it.path != path) {
                found.push(Toolchain { path, shows: known.shows, moved, is_cache: known.is_cache });
            }
        }
    }
    found
}

/// A variable such as `GOPATH=$HOME` must not bring the whole home in.
pub fn is_narrow(path: &Path, policy: &ResolvedPolicy) -> bool {
    let plain = path.is_absolute() && !path.components().any(|it| it == std::path::Component::ParentDir);
    plain && path.components().count() > 2 && !policy.home.starts_with(path)
}

impl ResolvedPolicy {
    /// `path` with a leading alias replaced by what it stands for.
    fn unalias(&self, path: &Path) -> PathBuf {
        let real =
            self.aliases.iter().find_map(|(alias, real)| Some(real.join(path.strip_prefix(alias).ok()?)));
        real.as_deref().unwrap_or(path).components().collect()
    }
}
