//! A shell line that is longer than the kernel lets one argument be.

/// Less than MAX_ARG_STRLEN, which is 32 pages with the final NUL.
const LONGEST: usize = (128 << 10) - 1;

/// Passes the line of `sh -c LINE` in parts, which the shell joins. It sees no arguments, as it would otherwise.
pub(super) fn in_parts(mut argv: Vec<Vec<u8>>) -> Vec<Vec<u8>> {
    let is_shell =
        |program: &[u8]| matches!(program.rsplit(|byte| *byte == b'/').next(), Some(b"sh" | b"bash"));
    let is_long = match &argv[..] {
        [program, flag, rest @ .., line] if rest.is_empty() || rest == [b"--"] => {
            line.len() > LONGEST && flag == b"-c" && is_shell(program)
        }
        _ => false,
    };
    let Some(line) = argv.pop_if(|_| is_long) else { return argv };
    let joined: String = (1..=line.len().div_ceil(LONGEST)).map(|number| format!("${{{number}}}")).collect();
    argv.extend([format!("eval \"set --; {joined}\"").into_bytes(), argv[0].clone()]);
    argv.extend(line.chunks(LONGEST).map(Vec::from));
    argv
}
