//! Showing how far the host has come with an image, while a call waits for it.

use std::time::Duration;

use execd_client::Client;
use execd_policy::image_name::{AFTER_ALL, ImageName};
use execd_proto::text::show_line;
use execd_proto::{ListImages, PullProgress};
use rustix::stdio::stderr;
use rustix::termios::{isatty, tcgetwinsize};
use tokio::time::{Instant, sleep};

use crate::terminal::{self, StatusLine};

const EVERY: Duration = Duration::from_millis(200);
/// Without a terminal, a smaller pull is not worth a line until it has taken `SLOW`.
const LARGE: u64 = 4 << 20;
const SLOW: Duration = Duration::from_secs(20);

pub fn show_bytes(bytes: u64) -> String {
    let (unit, name) =
        [(1 << 30, "GiB"), (1 << 20, "MiB")].into_iter().find(|it| bytes >= it.0).unwrap_or((1 << 10, "KiB"));
    format!("{:.1} {name}", bytes as f64 / unit as f64)
}

fn amounts(PullProgress { bytes, total_bytes, layers, total_layers, .. }: &PullProgress) -> String {
    match (*total_bytes, *bytes) {
        (0, 0) => String::new(),
        (0, bytes) => format!(": {}", show_bytes(bytes)),
        (total, bytes) => {
            format!(": {} of {}, {layers} of {total_layers} layers", show_bytes(bytes), show_bytes(total))
        }
    }
}

pub fn describe(pull: &PullProgress) -> String {
    format!("pulling {}{}", show_line(&pull.name), amounts(pull))
}

/// Waits for `work`, which may pull `image`. A terminal gets one line that changes, and anything else a line for each
/// quarter of the way. An empty name is no image.
pub async fn with_progress<T>(host: &Client, image: &str, work: impl Future<Output = T>) -> T {
    terminal::while_showing(show_progress(host, image), work).await
}

async fn show_progress(host: &Client, image: &str) {
    if image.is_empty() {
        return;
    }
    // Only the other machine knows where a relative path leads.
    let wanted = ImageName::parse(image).ok().map(|it| it.to_string());
    let (mut line, started, mut said) = (StatusLine::default(), Instant::now(), None);
    loop {
        sleep(EVERY).await;
        let Ok(listed) = host.call(ListImages { cursor: AFTER_ALL.into() }).await else { return };
        match listed.pulls.iter().find(|it| wanted.as_ref().is_none_or(|name| *name == it.name)) {
            None => line.erase(),
            Some(pull) if isatty(stderr()) => line.show(&fitted(pull)),
            Some(pull) if pull.bytes.max(pull.total_bytes) >= LARGE || started.elapsed() >= SLOW => {
                let quarter = Some(pull.bytes.saturating_mul(4).checked_div(pull.total_bytes));
                if std::mem::replace(&mut said, quarter) != quarter {
                    note!("execctl: {}", describe(pull));
                }
            }
            Some(_) => {}
        }
    }
}

/// A line that wrapped could not be written over, so a long name loses its start.
fn fitted(pull: &PullProgress) -> String {
    let columns = tcgetwinsize(stderr()).ok().map(|it| it.ws_col).filter(|it| *it > 0).unwrap_or(80);
    let over = (describe(pull).chars().count() + 1).saturating_sub(columns.into());
    let name = if over == 0 {
        pull.name.clone()
    } else {
        "…".chars().chain(pull.name.chars().skip(over + 1)).collect()
    };
    describe(&PullProgress { name, ..*pull }).chars().take(usize::from(columns) - 1).collect()
}
