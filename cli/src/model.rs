//! The argument `MODEL`: a path, or a Hugging Face model's name.

use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use lowbit::Checkpoint;

use crate::hub::{Hub, Name, Snapshot, Wanted};

pub const HELP: &str = "A model's folder, a .safetensors or .gguf file, or a Hugging Face name: OWNER/NAME[:GGUF_VARIANT][@REVISION]";

pub struct Model {
    /// Where it lies on this machine.
    pub path: PathBuf,
    pub checkpoint: Checkpoint,
    /// Where it came from, if it was given by name.
    pub snapshot: Option<Snapshot>,
}

impl Model {
    pub fn open(given: &Path, wanted: Wanted) -> Result<Self> {
        let snapshot = match given.symlink_metadata() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Some(
                by_name(given, wanted)
                    .with_context(|| format!("{}: there is no such file or folder", given.display()))?,
            ),
            // Opening it reports any other error.
            _ => None,
        };
        let path = snapshot.as_ref().map_or(given, |snapshot| &snapshot.folder).to_owned();
        let entry = snapshot.as_ref().and_then(|snapshot| snapshot.gguf.as_deref()).unwrap_or(&path);
        Ok(Self { checkpoint: Checkpoint::open(entry)?.with_16_bit_x(), path, snapshot })
    }
}

/// What is more likely a mistyped path than a name is never sent to the Hub.
fn by_name(given: &Path, wanted: Wanted) -> Result<Snapshot> {
    const NO_NAME: &str = "nor is it a Hugging Face name, which has the form OWNER/NAME";
    let name = given.to_str().and_then(Name::parse).context(NO_NAME)?;
    let hub = Hub::from_environment()?;
    match name.owner() {
        Some(owner) if !Path::new(owner).is_dir() => hub.snapshot(&name, wanted),
        owner => match (hub.cached(&name), owner) {
            (Some(snapshot), _) => snapshot.with_variant(&name),
            (None, None) => bail!(NO_NAME),
            (None, Some(owner)) => {
                bail!(
                    "Hugging Face was not asked, since `{owner}` is a folder here; for that, run from elsewhere"
                )
            }
        },
    }
}
