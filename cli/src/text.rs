//! What the program prints: names that cannot drive a terminal, and a log that cannot stop the work.

use std::fmt::{Display, Write as _};
use std::io::{self, Write as _};
use std::path::Path;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use lowbit_formats::checkpoint::printable;
use serde_json::Value;

/// The standard output of a command that writes a file. The file matters more, so a failure waits for the end.
#[derive(Default)]
pub struct Log {
    failure: Option<io::Error>,
}

impl Log {
    pub fn line(&mut self, text: impl Display) {
        if self.failure.is_none() {
            self.failure = say!("{text}").err();
        }
    }

    /// A reader that has left, such as `head`, got all that it wanted.
    pub fn finish(self) -> anyhow::Result<()> {
        match self.failure {
            Some(error) if error.kind() != io::ErrorKind::BrokenPipe => {
                Err(anyhow::Error::new(error)
                    .context("the work is done, but its report could not be printed"))
            }
            _ => Ok(()),
        }
    }
}

pub fn warn(text: impl Display) {
    let _ = writeln!(io::stderr(), "warning: {}", printable(&text.to_string()));
}

pub fn shown(path: &Path) -> String {
    printable(&path.to_string_lossy())
}

/// Such as `1 layer` and `2 layers`.
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// JSON that parses to the same names, with an escape for each character that [`printable`] would not show.
pub fn json_text(document: &Value) -> String {
    let mut text = String::new();
    for character in format!("{document:#}").chars() {
        let mut bytes = [0; 4];
        let plain: &str = character.encode_utf8(&mut bytes);
        // JSON escapes what is below the space itself, so these are the lines between its values.
        if character <= '~' || printable(plain) == plain {
            text.push(character);
        } else {
            for unit in character.encode_utf16(&mut [0; 2]) {
                let _ = write!(text, "\\u{unit:04x}");
            }
        }
    }
    text
}

/// A bar that counts bytes on standard error, if that is a terminal, and leaves nothing behind.
pub fn progress_bar(bytes: u64) -> ProgressBar {
    let style =
        ProgressStyle::with_template("{msg}{wide_bar} {decimal_bytes}/{decimal_total_bytes}, {eta} left");
    ProgressBar::new(bytes)
        .with_style(style.expect("the template is valid"))
        .with_finish(ProgressFinish::AndClear)
}
