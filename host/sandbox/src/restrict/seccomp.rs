//! Builds seccomp filters that match system calls by number and arguments.

use std::collections::BTreeMap;
use std::io;

use libc::c_long;
use seccompiler::SeccompCmpArgLen::{self, Dword, Qword};
use seccompiler::SeccompCmpOp::{self, Eq, MaskedEq, Ne};
use seccompiler::{BpfProgram, SeccompAction, SeccompCondition, SeccompFilter, SeccompRule, sock_filter};

pub const SYS_FCHMODAT2: c_long = 452;
pub const SYS_SETXATTRAT: c_long = 463;

/// Calls that send a signal to the process in their first argument.
pub const SIGNALLING: &[c_long] = &[
    libc::SYS_kill,
    libc::SYS_rt_sigqueueinfo,
    libc::SYS_rt_tgsigqueueinfo,
    libc::SYS_tgkill,
    libc::SYS_tkill,
];

/// A set of calls, which all get one verdict. Every other call is allowed.
pub struct Filter(BTreeMap<c_long, Vec<SeccompRule>>);

/// An argument's position and width, and how it compares with a value.
#[derive(Clone)]
pub struct Test(u8, SeccompCmpArgLen, SeccompCmpOp, u32);

impl Filter {
    /// These, whatever their arguments.
    pub fn all(calls: &[c_long]) -> Self {
        Self(calls.iter().map(|&call| (call, Vec::new())).collect())
    }

    pub fn add(&mut self, call: c_long) {
        self.0.insert(call, Vec::new());
    }

    pub fn remove(&mut self, call: c_long) {
        self.0.remove(&call);
    }

    /// Adds a call for the arguments that pass all of `tests`.
    pub fn when(&mut self, call: c_long, tests: &[Test]) -> io::Result<()> {
        let condition = |Test(arg, width, op, value)| SeccompCondition::new(arg, width, op, value.into());
        let rule = tests.iter().cloned().map(condition).collect::<Result<_, _>>().and_then(SeccompRule::new);
        self.0.entry(call).or_default().push(rule.map_err(io::Error::other)?);
        Ok(())
    }

    /// Makes them fail with `errno`, on this thread and all that it starts.
    pub fn refuse(self, errno: i32) -> io::Result<()> {
        seccompiler::apply_filter(&self.compile(libc::SECCOMP_RET_ERRNO | errno as u32)?)
            .map_err(io::Error::other)
    }

    /// A filter that returns `verdict` for them.
    pub fn compile(self, verdict: u32) -> io::Result<BpfProgram> {
        // seccompiler cannot name every verdict, so `Trap` is compiled and then replaced.
        let compile = || -> Result<BpfProgram, seccompiler::BackendError> {
            let arch = std::env::consts::ARCH.try_into()?;
            SeccompFilter::new(self.0, SeccompAction::Allow, SeccompAction::Trap, arch)?.try_into()
        };
        let mut program = [&refuse_x32()[..], &compile().map_err(io::Error::other)?].concat();
        let stand_in = ((libc::BPF_RET | libc::BPF_K) as u16, libc::SECCOMP_RET_TRAP);
        program.iter_mut().filter(|op| (op.code, op.k) == stand_in).for_each(|op| op.k = verdict);
        Ok(program)
    }
}

pub fn is(arg: u8, value: i32) -> Test {
    Test(arg, Dword, Eq, value as u32)
}

pub fn is_not(arg: u8, value: i32) -> Test {
    Test(arg, Dword, Ne, value as u32)
}

pub fn masked(arg: u8, mask: i32, value: i32) -> Test {
    Test(arg, Dword, MaskedEq(mask as u64), value as u32)
}

pub fn has(arg: u8, bits: i32) -> Test {
    masked(arg, bits, bits)
}

/// The other tests look only at the low 32 bits, as the kernel does of an int.
pub fn is_not_null(arg: u8) -> Test {
    Test(arg, Qword, Ne, 0)
}

/// The x32 ABI has the same calls under other numbers, and seccompiler lets them through.
fn refuse_x32() -> [sock_filter; 3] {
    let op = |code: u32, jf, k| sock_filter { code: code as u16, jt: 0, jf, k };
    [
        op(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        op(libc::BPF_JMP | libc::BPF_JGE | libc::BPF_K, 1, 0x4000_0000),
        op(libc::BPF_RET | libc::BPF_K, 0, libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32),
    ]
}
