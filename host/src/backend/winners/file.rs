//! The file of one card's winners.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use lowbit_formats::checkpoint::printable;
use serde::{Deserialize, Serialize};

use super::entry::Entry;
use crate::gpu::Gpu;

pub const FOLDER_VARIABLE: &str = "LOWBIT_TUNING_DIR";

/// Raise this when a key or a choice's text changes its meaning.
const VERSION: u32 = 1;
/// The hash of the kernels' source. Entries have fingerprints of their own, but earlier releases go by this.
const KERNELS: &str = include_str!("../../../ptx/source.sha256").trim_ascii();
/// Room for thousands of layer shapes.
const MOST_BYTES: u64 = 16 << 20;

#[derive(Serialize, Deserialize)]
struct Contents {
    version: u32,
    card: String,
    kernels: String,
    entries: Vec<Entry>,
}

/// What every version of the file has.
#[derive(Deserialize)]
struct Versioned {
    version: u32,
}

#[derive(Clone, Debug)]
pub struct TuningFile {
    path: PathBuf,
    card: String,
}

fn folder() -> Option<PathBuf> {
    let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let cache = || {
        let named = variable("XDG_CACHE_HOME").filter(|path| path.is_absolute());
        named.or_else(|| Some(std::env::home_dir()?.join(".cache")))
    };
    variable(FOLDER_VARIABLE).or_else(|| Some(cache()?.join("lowbit/tuning")))
}

impl TuningFile {
    /// `None` if the environment names no folder.
    pub fn of(gpu: &Gpu) -> Option<Self> {
        let card =
            format!("{}, {} SMs, {}", gpu.facts().name, gpu.facts().sm_count, gpu.target().base().name);
        Some(Self::in_folder(&folder()?, card))
    }

    pub(super) fn in_folder(folder: &Path, card: String) -> Self {
        let words =
            card.split(|letter: char| !letter.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
        let name = words.collect::<Vec<_>>().join("-").to_lowercase();
        Self { path: folder.join(name + ".json"), card }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// No entries if there is no file, or, after a warning, if it cannot be used.
    pub(super) fn read(&self) -> Vec<Entry> {
        self.try_read().unwrap_or_else(|reason| {
            warn_once(format!(
                "ignoring the tuning file {:?}: {reason}; the next tuning replaces it",
                self.path
            ));
            Vec::new()
        })
    }

    fn try_read(&self) -> Result<Vec<Entry>, String> {
        use io::ErrorKind::{NotADirectory, NotFound};
        let unreadable = |error: io::Error| format!("it cannot be read ({error})");
        let damaged = |error: serde_json::Error| format!("it is damaged ({error})");
        match fs::metadata(&self.path) {
            Err(error) if matches!(error.kind(), NotFound | NotADirectory) => return Ok(Vec::new()),
            Err(error) => return Err(unreadable(error)),
            // Opening a pipe would wait for ever.
            Ok(found) if !found.is_file() => return Err("it is not a regular file".into()),
            Ok(found) if found.len() > MOST_BYTES => return Err("it is far too large".into()),
            Ok(_) => {}
        }
        let bytes = fs::read(&self.path).map_err(unreadable)?;
        let Versioned { version } = serde_json::from_slice(&bytes).map_err(damaged)?;
        if version != VERSION {
            return Err(format!("it has version {version}, and this lowbit reads version {VERSION}"));
        }
        match serde_json::from_slice::<Contents>(&bytes).map_err(damaged)? {
            contents if contents.card != self.card => Err("it is for another card".into()),
            contents => Ok(contents.entries),
        }
    }

    /// Finds out now, and not after the timing.
    pub fn check_writable(&self) -> io::Result<()> {
        self.lock().map(drop)
    }

    /// Adds entries, in place of any with the same keys. Readers see the old file or the new, never a part.
    pub fn merge(&self, new: Vec<Entry>) -> io::Result<()> {
        let _lock = self.lock()?;
        let mut entries = match self.try_read() {
            Ok(entries) => entries,
            // It may be a later version's, or one that can be mended.
            Err(_) if self.path.is_file() => {
                fs::copy(&self.path, self.path.with_extension("old")).map(|_| Vec::new())?
            }
            Err(_) => Vec::new(),
        };
        entries.retain(|old| {
            !new.iter().any(|new| (&new.layer, new.call, new.m) == (&old.layer, old.call, old.m))
        });
        entries.extend(new);
        entries.sort();
        let contents =
            Contents { version: VERSION, card: self.card.clone(), kernels: KERNELS.into(), entries };

        // The lock makes one name enough, so a killed tuner leaves nothing that the next does not reuse.
        let partial = self.path.with_extension("partial");
        let write = || {
            let mut file = File::create(&partial)?;
            file.write_all(&serde_json::to_vec_pretty(&contents)?)?;
            file.sync_all()?;
            fs::rename(&partial, &self.path)
        };
        write().inspect_err(|_| drop(fs::remove_file(&partial)))
    }

    /// Keeps two tuners from losing one another's entries.
    fn lock(&self) -> io::Result<File> {
        self.path.parent().map_or(Ok(()), fs::create_dir_all)?;
        let file = File::options().create(true).append(true).open(self.path.with_extension("lock"))?;
        file.lock()?;
        Ok(file)
    }
}

/// Each of a process's devices reads the file.
pub(super) fn warn_once(message: String) {
    static GIVEN: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let line = format!("lowbit: warning: {}\n", printable(&message));
    if GIVEN.lock().unwrap_or_else(PoisonError::into_inner).insert(message) {
        let _ = io::stderr().write_all(line.as_bytes());
    }
}
