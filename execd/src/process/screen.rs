//! What a command's terminal shows.
//!
//! The screen is rendered from the log when it is asked for. So a command that nobody looks at costs nothing,
//! and output that is slow to render never runs on the event loop.

use std::sync::Arc;
use std::time::{Duration, Instant};

use execd_proto::{MAX_PAYLOAD, Result, Screen, ScreenResult};
use execd_tree::parallel::lock;

use super::Commands;
use super::command::Command;
use super::emulator::{Emulator, MAX_SCREEN};
use super::terminal::no_terminal;
use crate::context::blocking;

/// How long one `screen` may spend rendering. The next goes on from there.
const RENDER_TIME: Duration = Duration::from_secs(2);

pub(crate) async fn screen(commands: Arc<Commands>, Screen { command }: Screen) -> Result<ScreenResult> {
    let command = commands.find(&command)?;
    blocking(move || {
        let mut display = lock(&command.display);
        let screen = display.get_or_insert_default().render(&command);
        // A finished command is kept for its log. Drop its screen, which can be larger than the log.
        if command.state.borrow().is_over() {
            *display = None;
        }
        screen
    })
    .await
}

/// A model of the screen, as of some offset in the output.
#[derive(Default)]
pub(super) struct Display {
    emulator: Emulator,
    offset: u64,
    /// Some output never reached the model.
    missed: bool,
}

impl Display {
    fn render(&mut self, command: &Command) -> Result<ScreenResult> {
        let deadline = Instant::now() + RENDER_TIME;
        let (target, ending) = {
            let state = command.state.borrow();
            (state.log.len(), state.ending().cloned())
        };
        let size = loop {
            let (chunk, (size, until)) = {
                let state = command.state.borrow();
                let chunk = state.log.read(self.offset, 512).into_iter().next();
                let offset = chunk.as_ref().map_or(self.offset, |chunk| chunk.offset);
                (chunk, state.terminal.as_ref().ok_or_else(no_terminal)?.size_at(offset))
            };
            let Some(chunk) = chunk.filter(|_| self.offset < target && Instant::now() < deadline) else {
                self.missed |= !self.emulator.draw(size, &[]);
                break size;
            };
            let data = &chunk.data[..(chunk.data.len() as u64).min(until - chunk.offset) as usize];
            self.missed |= chunk.offset != self.offset;
            self.missed |= !self.emulator.draw(size, data);
            self.offset = chunk.offset + data.len() as u64;
        };

        let screen = self.emulator.screen();
        let rows: Vec<_> = screen.rows(0, screen.size().1).map(|row| row.trim_end().to_owned()).collect();
        let mut text = rows.join("\n").trim_end().to_owned();
        let cut =
            text.len() > MAX_PAYLOAD || size.columns > MAX_SCREEN.columns || size.rows > MAX_SCREEN.rows;
        text.truncate(text.floor_char_boundary(MAX_PAYLOAD));
        let (row, column) = screen.cursor_position();
        Ok(ScreenResult {
            text,
            size: Some(size),
            cursor_row: row.into(),
            cursor_column: column.into(),
            offset: self.offset,
            partial: cut || self.missed || self.offset < target,
            ending,
        })
    }
}
