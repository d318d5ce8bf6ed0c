//! Writes small GGUF files.

use std::fs;

use lowbit_formats::checkpoint::{Checkpoint, CheckpointError};
use tempfile::TempDir;

#[derive(Clone, Default)]
pub struct File {
    /// Each name, type and value.
    pub keys: Vec<(String, u32, Vec<u8>)>,
    pub tensors: Vec<Stored>,
}

#[derive(Clone)]
pub struct Stored {
    pub name: String,
    /// Outermost first.
    pub shape: Vec<u64>,
    pub kind: u32,
    pub bytes: Vec<u8>,
    /// In place of the true one.
    pub offset: Option<u64>,
}

pub fn string(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

/// The start of an array.
pub fn array(kind: u32, count: u64) -> Vec<u8> {
    [&kind.to_le_bytes()[..], &count.to_le_bytes()].concat()
}

impl File {
    pub fn of(architecture: &str) -> Self {
        Self::default().key("general.architecture", 8, string(architecture))
    }

    pub fn key(mut self, name: &str, kind: u32, value: impl Into<Vec<u8>>) -> Self {
        self.keys.retain(|(other, ..)| other != name);
        self.keys.push((name.to_owned(), kind, value.into()));
        self
    }

    pub fn size(self, name: &str, value: u32) -> Self {
        self.key(name, 4, value.to_le_bytes())
    }

    pub fn tensor(mut self, name: &str, shape: &[u64], kind: u32, bytes: Vec<u8>) -> Self {
        self = self.without(name);
        self.tensors.push(Stored { name: name.to_owned(), shape: shape.to_vec(), kind, bytes, offset: None });
        self
    }

    /// An F32 tensor that counts up from `first`.
    pub fn counting(self, name: &str, shape: &[u64], first: f32) -> Self {
        let bytes = (0..shape.iter().product()).flat_map(|at| (first + at as f32).to_le_bytes());
        self.tensor(name, shape, 0, bytes.collect())
    }

    pub fn without(mut self, name: &str) -> Self {
        self.tensors.retain(|tensor| tensor.name != name);
        self
    }

    pub fn bytes(&self) -> Vec<u8> {
        let alignment = self.keys.iter().find(|(name, ..)| name == "general.alignment");
        let alignment = alignment.map_or(32, |(.., value)| usize::from(value[0].max(1)));
        let counts = [self.tensors.len(), self.keys.len()].map(|count| (count as u64).to_le_bytes());
        let (mut header, mut data) = ([b"GGUF\x03\0\0\0", counts.as_flattened()].concat(), Vec::new());
        for (name, kind, value) in &self.keys {
            header.extend([&string(name)[..], &kind.to_le_bytes(), value].concat());
        }
        for Stored { name, shape, kind, bytes, offset } in &self.tensors {
            data.resize(data.len().next_multiple_of(alignment), 0);
            header.extend(string(name).into_iter().chain((shape.len() as u32).to_le_bytes()));
            header.extend(shape.iter().rev().flat_map(|size| size.to_le_bytes()).chain(kind.to_le_bytes()));
            header.extend(offset.unwrap_or(data.len() as u64).to_le_bytes());
            data.extend(bytes);
        }
        header.resize(header.len().next_multiple_of(alignment), 0);
        [header, data].concat()
    }

    pub fn open(&self) -> Result<Opened, CheckpointError> {
        open(&self.bytes())
    }
}

pub fn open(bytes: &[u8]) -> Result<Opened, CheckpointError> {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("model.gguf");
    fs::write(&path, bytes).unwrap();
    Ok(Opened { model: Checkpoint::open(path)?, _folder: folder })
}

#[derive(Debug)]
pub struct Opened {
    model: Checkpoint,
    _folder: TempDir,
}

impl std::ops::Deref for Opened {
    type Target = Checkpoint;

    fn deref(&self) -> &Checkpoint {
        &self.model
    }
}
