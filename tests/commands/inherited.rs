//! What a command takes from its caller: the umask, the priority and the resource limits.

use super::*;

/// Runs a shell line outside the cell, in which `$0` is execctl.
fn outside(sandbox: &Sandbox, line: &str) -> Ran {
    sandbox.with_execctl(sandbox.tree.command("bash").args(["-ec", line]))
}

#[test]
fn a_command_has_its_callers_umask() {
    each_user(|sandbox| {
        let line = r#"
            umask 077; $0 run -- touch closed; $0 git -- init -q
            echo '{"exec": {"argv": ["touch", "called"]}}' | $0 call >/dev/null
            PATH=${0%/*}:$PATH $0 --via 'umask 002; env' run -- touch carried
            umask 002; $0 run -- touch open
            PATH=${0%/*}:$PATH $0 --via 'umask 077; env' run -- touch far
            stat -c %a closed .git/HEAD called carried open far"#;
        assert_eq!(outside(sandbox, line).ok(), "600\n600\n600\n600\n664\n600\n");
    });
}

/// Prints all that is inherited but the limit on processes, which has a default, and on locks, which is the tag.
const SHOW: &str = r#"
    SHOW='nice; ionice; cut -d" " -f41 /proc/self/stat; grep Cpus_allowed: /proc/self/status
          grep -v -e processes -e locks /proc/self/limits'
    same() { test "$("$@" sh -c "$SHOW")" = "$("$@" $0 run -- sh -c "$SHOW")"; }
"#;

#[test]
fn a_command_has_its_own_callers_priority_and_limits() {
    each_user(|sandbox| {
        let line = r#"
            $0 run --detach -- sleep 600 >/dev/null
            cpu=$(taskset -pc $$ | grep -o '[0-9]*$')
            same nice -n 15 ionice -c 3 chrt -b 0 taskset -c $cpu prlimit --nofile=200:256 --fsize=4096 --cpu=50:60 \
                --as=8000000000 --data=4000000000 --stack=4000000 --core=0 --sigpending=99 --msgqueue=0 --memlock=0
            same env
            prlimit --nproc=3000:4000 $0 run -- bash -c 'ulimit -Su; ulimit -Hu'"#;
        assert_eq!(outside(sandbox, &format!("{SHOW}{line}")).ok(), "3000\n4000\n");
    });
}

#[test]
fn a_stricter_host_is_replaced_unless_it_is_in_use() {
    each_user(|sandbox| {
        let line = r#"
            cpu=$(taskset -pc $$ | grep -o '[0-9]*$')
            for strict in 'nice -n 15' 'prlimit --nofile=256' 'prlimit --cpu=60' 'ionice -c 3' "taskset -c $cpu"; do
                $0 shutdown; same $strict; same env
            done
            $0 shutdown
            nice -n 19 prlimit --nofile=256 $0 run --detach --id server -- sleep 600
            $0 run -- sh -c 'nice; ulimit -n'
            prlimit --nofile=100 $0 run -- sh -c 'ulimit -n'
            $0 ps | grep -c server
            $0 shutdown
            nice -n 19 $0 run --detach --id ended -- echo kept
            while nice -n 19 $0 ps | grep -q running; do sleep 0.01; done
            $0 output ended"#;
        assert_eq!(outside(sandbox, &format!("{SHOW}{line}")).ok(), "server\n19\n256\n100\n1\nended\nkept\n");
    });
}

#[test]
fn the_soft_limits_of_the_first_caller_do_not_bind_the_host() {
    each_user(|sandbox| {
        let line = r#"
            prlimit --fsize=100: --nofile=24: --cpu=1: --stack=4000000: $0 run --detach --id first -- sleep 600
            head -c 100000 /dev/zero | $0 write big
            same env
            $0 ps | grep -c first"#;
        assert_eq!(outside(sandbox, &format!("{SHOW}{line}")).ok(), "first\n1\n");
    });
}

#[test]
fn commands_are_the_first_victims_when_memory_runs_out() {
    let own = fs::read_to_string("/proc/self/oom_score_adj").unwrap();
    for backend in ["namespaces", "landlock"] {
        each_user(|sandbox| {
            let line = "cat /proc/self/oom_score_adj /proc/$PPID/oom_score_adj";
            let ran = sandbox.execctl(&["--backend", backend, "run", "--", "sh", "-c", line]);
            assert_eq!(ran.ok(), format!("1000\n{own}"));
        });
    }
}

#[test]
fn processes_are_limited_by_default() {
    each_user(|sandbox| {
        let most = sandbox.limit("default_pids");
        let limit: usize =
            sandbox.execctl(&["run", "--", "bash", "-c", "ulimit -Hu"]).ok().trim().parse().unwrap();
        assert!((256..=most + 2).contains(&limit), "{limit}");
    });
}

#[test]
fn a_command_that_forks_without_end_is_ended_with_no_limit_named() {
    skip_unless!(installed("perl"));
    each_user(|sandbox| {
        // The caller's lower limit spares the machine. It stops at twice that in any case. It tries each fork until it
        // works, since a thread of execd's that ends would leave a command that has given up just below the limit.
        let line = r#"
            $0 run -- true
            bomb='for (1..1200) { my $p; 1 until defined($p = fork); last unless $p } sleep 600'
            prlimit --nproc=600 $0 run -- perl -e "$bomb" || $0 run -- echo answered"#;
        let ran = outside(sandbox, line);
        assert_eq!(ran.ok(), "answered\n");
        assert_has(&ran.stderr, &["ran out of processes"]);
    });
}
