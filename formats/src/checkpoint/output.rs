//! Writes files and folders that appear whole or not at all.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use tempfile::{Builder, TempDir};

use super::error::{CheckpointError, CheckpointErrorKind, Result};

/// Well within the usual limits on open files.
const MOST_OPEN_FILES: usize = 128;

/// Files on their way to `destination`, which is either one of them or the folder of them all.
///
/// On Linux the files have no name until they are complete, so that even a killed process leaves nothing.
/// Elsewhere, or if they are too many to keep open, they wait in a hidden folder, which only a killed process
/// fails to remove.
pub(super) struct Staging {
    destination: PathBuf,
    all: Vec<File>,
    /// The names still to give, each with its place in `all`.
    unnamed: Vec<(PathBuf, usize)>,
    hidden: Option<TempDir>,
}

impl Staging {
    pub fn new(destination: &Path) -> Self {
        Self { destination: destination.to_owned(), all: Vec::new(), unnamed: Vec::new(), hidden: None }
    }

    /// Staging for a folder that must not exist yet.
    pub fn for_new_folder(destination: &Path) -> Result<Self> {
        let staging = Self::new(destination);
        // First, since `absent/../model` names nothing until `absent` exists.
        fs::create_dir_all(folder_of(destination)).map_err(|error| staging.failed(error))?;
        if destination.symlink_metadata().is_ok() {
            let cause = "it exists already, and lowbit never overwrites a model; name a new folder";
            return Err(CheckpointError::new(CheckpointErrorKind::AlreadyExists, destination, cause));
        }
        Ok(staging)
    }

    pub fn failed(&self, error: io::Error) -> CheckpointError {
        CheckpointError::io(&self.destination, "write it, so nothing was written", error)
    }

    /// `name` may have folders in it. The files that were created before must be complete.
    pub fn create(&mut self, name: impl AsRef<Path>) -> io::Result<File> {
        if self.all.len() == MOST_OPEN_FILES {
            self.close_all()?;
        }
        let file = match unnamed::create(folder_of(&self.destination)) {
            Ok(file) => {
                self.unnamed.push((name.as_ref().to_owned(), self.all.len()));
                file
            }
            // Some file systems have no unnamed files. Any other cause will recur here, and be reported.
            Err(_) => File::create_new(self.place_for(name.as_ref())?)?,
        };
        self.all.push(file.try_clone()?);
        Ok(file)
    }

    /// Publishes the folder. A rename replaces nothing but an empty folder, so a race loses no data.
    pub fn publish_folder(self) -> Result<()> {
        self.publish(None)
    }

    /// Publishes the file that was created as `name`, in place of any older one.
    pub fn publish_file(self, name: &str) -> Result<()> {
        self.publish(Some(name))
    }

    fn publish(mut self, only: Option<&str>) -> Result<()> {
        let mut steps = || {
            self.close_all()?;
            let folder = self.hidden_folder()?;
            fs::rename(only.map_or(folder.clone(), |name| folder.join(name)), &self.destination)
        };
        steps().map_err(|error| self.failed(error))
    }

    /// Leaves every file in the hidden folder.
    fn close_all(&mut self) -> io::Result<()> {
        // Flush before anything has a name: this is the slow step, and where a full disk may show.
        self.all.iter().try_for_each(File::sync_all)?;
        for (name, place) in std::mem::take(&mut self.unnamed) {
            let path = self.place_for(&name)?;
            unnamed::link(&self.all[place], &path)?;
        }
        self.all.clear();
        Ok(())
    }

    fn place_for(&mut self, name: &Path) -> io::Result<PathBuf> {
        let path = self.hidden_folder()?.join(name);
        fs::create_dir_all(folder_of(&path)).map(|()| path)
    }

    fn hidden_folder(&mut self) -> io::Result<PathBuf> {
        let hidden = match &mut self.hidden {
            Some(hidden) => hidden,
            none => none
                .insert(Builder::new().prefix(".lowbit-partial-").tempdir_in(folder_of(&self.destination))?),
        };
        Ok(hidden.path().to_owned())
    }
}

/// The folder that holds `path`.
pub(super) fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

#[cfg(target_os = "linux")]
mod unnamed {
    use std::fs::File;
    use std::io;
    use std::os::fd::AsRawFd;
    use std::path::Path;

    use rustix::fs::{AtFlags, CWD, Mode, OFlags, linkat, open};

    pub fn create(folder: &Path) -> io::Result<File> {
        let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
        let file = File::from(open(folder, flags, Mode::from_raw_mode(0o666))?);
        // Without /proc the file could never be named.
        std::fs::metadata(handle(&file))?;
        Ok(file)
    }

    pub fn link(file: &File, path: &Path) -> io::Result<()> {
        Ok(linkat(CWD, handle(file), CWD, path, AtFlags::SYMLINK_FOLLOW)?)
    }

    fn handle(file: &File) -> String {
        format!("/proc/self/fd/{}", file.as_raw_fd())
    }
}

#[cfg(not(target_os = "linux"))]
mod unnamed {
    use std::fs::File;
    use std::io;
    use std::path::Path;

    pub fn create(_: &Path) -> io::Result<File> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub fn link(_: &File, _: &Path) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
}
