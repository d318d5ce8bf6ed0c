//! The error of every checkpoint operation: a file, perhaps a tensor, and a cause.

use std::fmt::{self, Display};
use std::io;
use std::path::{Path, PathBuf};

pub(super) type Result<T> = std::result::Result<T, CheckpointError>;

/// What sort of thing went wrong with a checkpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CheckpointErrorKind {
    /// The operating system refused to read or write.
    Io,
    /// A file, layer or tensor is not there.
    NotFound,
    /// A file is damaged, or disagrees with itself or with the config.
    Malformed,
    /// The checkpoint may be sound, but lowbit cannot use it.
    Unsupported,
    /// The output exists already.
    AlreadyExists,
    /// There is not enough host memory for a layer.
    OutOfMemory,
}

/// A failure to read or write a checkpoint. Its message names the file, the tensor and the cause.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CheckpointError {
    kind: CheckpointErrorKind,
    file: PathBuf,
    tensor: Option<String>,
    cause: String,
}

impl CheckpointError {
    /// What sort of thing went wrong.
    pub fn kind(&self) -> CheckpointErrorKind {
        self.kind
    }

    /// The file or folder at fault.
    pub fn file(&self) -> &Path {
        &self.file
    }

    /// The tensor at fault, if the fault lies in one.
    pub fn tensor(&self) -> Option<&str> {
        self.tensor.as_deref()
    }

    pub(super) fn new(kind: CheckpointErrorKind, file: &Path, cause: impl Display) -> Self {
        Self { kind, file: file.to_owned(), tensor: None, cause: cause.to_string() }
    }

    pub(super) fn malformed(file: &Path, cause: impl Display) -> Self {
        Self::new(CheckpointErrorKind::Malformed, file, cause)
    }

    pub(super) fn unsupported(file: &Path, cause: impl Display) -> Self {
        Self::new(CheckpointErrorKind::Unsupported, file, cause)
    }

    pub(super) fn not_found(file: &Path, cause: impl Display) -> Self {
        Self::new(CheckpointErrorKind::NotFound, file, cause)
    }

    /// What the logical weights refused, after `context`. It is of this kind unless memory ran out.
    pub(super) fn from_weights(
        kind: CheckpointErrorKind,
        file: &Path,
        context: &str,
        error: crate::Error,
    ) -> Self {
        let is_memory = matches!(error, crate::Error::OutOfMemory { .. });
        let kind = if is_memory { CheckpointErrorKind::OutOfMemory } else { kind };
        Self::new(kind, file, format_args!("{context}{error}"))
    }

    pub(super) fn io(file: &Path, action: &str, error: io::Error) -> Self {
        let kind = match error.kind() {
            io::ErrorKind::NotFound => CheckpointErrorKind::NotFound,
            io::ErrorKind::OutOfMemory => CheckpointErrorKind::OutOfMemory,
            _ => CheckpointErrorKind::Io,
        };
        let advice = if is_out_of_handles(&error) {
            "; the process has run out of file handles, so close some or raise its limit (`ulimit -n`)"
        } else {
            ""
        };
        Self::new(kind, file, format_args!("cannot {action}: {error}{advice}"))
    }

    pub(super) fn in_tensor(mut self, name: &str) -> Self {
        self.tensor = Some(name.to_owned());
        self
    }
}

impl Display for CheckpointError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: ", printable(&self.file.to_string_lossy()))?;
        if let Some(tensor) = &self.tensor {
            write!(f, "tensor `{}`: ", printable(tensor))?;
        }
        f.write_str(&printable(&self.cause))
    }
}

impl std::error::Error for CheckpointError {}

fn is_out_of_handles(error: &io::Error) -> bool {
    cfg_select! {
        unix => matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)),
        // Windows' ERROR_TOO_MANY_OPEN_FILES.
        _ => error.raw_os_error() == Some(4),
    }
}

/// Escapes control and direction characters, so that a name from a file cannot drive the terminal that shows it,
/// or reorder the text around it.
#[doc(hidden)]
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        // Unicode's Bidi_Control, and its separators of lines and paragraphs.
        let steers = matches!(character, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if character.is_control() || steers {
            shown.extend(character.escape_default());
        } else {
            shown.push(character);
        }
    }
    shown
}

/// The advice for a name that is not among `known`: the nearest three.
pub(super) fn suggest<'a>(wanted: &str, known: impl Iterator<Item = &'a str>) -> String {
    // An edit distance costs the product of the lengths, and no real name is this long.
    const LONGEST: usize = 256;
    let distance = |name: &str| {
        if name.contains(wanted) || name.len().max(wanted.len()) > LONGEST {
            (!name.contains(wanted), name.len())
        } else {
            (true, strsim::levenshtein(wanted, name))
        }
    };
    let mut ranked: Vec<_> = known.map(|name| (distance(name), name)).collect();
    ranked.sort_unstable();
    let nearest: Vec<_> = ranked.iter().take(3).map(|(_, name)| format!("`{name}`")).collect();
    match nearest.len() {
        0 => "it has none".to_owned(),
        1 => format!("the only one is {}", nearest[0]),
        _ => format!("the nearest are {}", nearest.join(", ")),
    }
}
