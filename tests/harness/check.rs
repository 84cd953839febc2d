//! Assertions and waits.

use super::*;

/// Long enough for a loaded machine; reaching it means that something hangs.
pub const PATIENCE: Duration = Duration::from_secs(60);

const PAUSE: Duration = Duration::from_millis(2);

/// Waits for a state that announces itself by no event.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        std::thread::sleep(PAUSE);
    }
}

/// The same, while the runtime's other tasks go on.
pub async fn until(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let start = Instant::now();
    while !holds().await {
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        tokio::time::sleep(PAUSE).await;
    }
}

#[track_caller]
pub fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "no {part:?} in:\n{text}");
    }
}

/// Requires an error that has this code, changed nothing and names a next move.
#[track_caller]
pub fn refused<T: Debug>(result: Result<T>, code: Code) -> Error {
    let error = failed(result, code);
    assert_eq!(error.effect(), Effect::None, "{error:?}");
    error
}

/// Requires an error that has this code and names a next move, whatever its effect.
#[track_caller]
pub fn failed<T: Debug>(result: Result<T>, code: Code) -> Error {
    let error = result.unwrap_err();
    assert!(error.is(code) && !error.next.is_empty(), "{error:?}");
    error
}

/// Makes a test of each row, which calls one function with the row's value.
macro_rules! test_table {
    ($function:path; $($name:ident: $value:expr,)*) => {
        $(#[test]
        fn $name() {
            $function($value);
        })*
    };
}
pub(crate) use test_table;
