//! A model's files, and the device that its tensors go to.

use std::fs::{self, File};
use std::io::{Cursor, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use candle_core::quantized::gguf_file::Content;
use candle_core::{DType, Device, Tensor};
use lowbit::Checkpoint;
use serde::de::DeserializeOwned;

use crate::config::Config;
use crate::hub::{Hub, Name, Wanted};

/// Several times what the keys of a model with the largest vocabulary take.
const MOST_KEY_BYTES: u64 = 64 << 20;

pub struct Source {
    pub checkpoint: Checkpoint,
    pub files: Files,
    pub config: Config,
    pub device: Device,
    /// The type of the activations.
    pub dtype: DType,
}

pub enum Files {
    Folder(PathBuf),
    /// `keys` lists no tensors.
    Gguf {
        parts: Vec<PathBuf>,
        keys: Content,
    },
}

impl Source {
    pub fn open(given: &Path, device: Device, dtype: DType) -> Result<Self> {
        let path = if given.exists() {
            given.to_owned()
        } else {
            fetch(given).with_context(|| format!("{}: there is no such file or folder", given.display()))?
        };
        let checkpoint = Checkpoint::open(&path)?.with_16_bit_x();
        let files = if checkpoint.method()? == Some("gguf") {
            let parts = checkpoint.files();
            Files::Gguf { keys: read_keys(&parts[0])?, parts }
        } else {
            Files::Folder(if path.is_dir() { path } else { path.with_file_name("") })
        };
        let config = match &files {
            Files::Folder(folder) => Config::from_json(read_json(&folder.join("config.json"))?)?,
            Files::Gguf { keys, .. } => Config::from_gguf(keys, &checkpoint)?,
        };
        Ok(Self { checkpoint, files, config, device, dtype })
    }

    pub fn final_norm(&self) -> Result<Tensor> {
        self.vector("model.norm", "output_norm")
    }

    /// A norm's weight, in f32, by Hugging Face's name for it within a block and by GGUF's.
    pub fn norm(&self, block: usize, in_folder: &str, in_gguf: &str) -> Result<Tensor> {
        self.vector(&format!("model.layers.{block}.{in_folder}"), &format!("blk.{block}.{in_gguf}"))
    }

    pub fn attention_norm(&self, block: usize) -> Result<Tensor> {
        self.norm(block, "input_layernorm", "attn_norm")
    }

    pub fn mlp_norm(&self, block: usize) -> Result<Tensor> {
        self.norm(block, "post_attention_layernorm", "ffn_norm")
    }

    /// The blocks that are mixtures of experts.
    pub fn mixtures(&self) -> Vec<usize> {
        let number = |name: &str| name.split('.').find_map(|part| part.parse().ok());
        self.checkpoint.moe_names().into_iter().filter_map(number).collect()
    }

    fn vector(&self, in_folder: &str, in_gguf: &str) -> Result<Tensor> {
        let module = if matches!(self.files, Files::Folder(_)) { in_folder } else { in_gguf };
        Ok(Tensor::new(self.checkpoint.tensor(&format!("{module}.weight"))?.to_f32()?, &self.device)?)
    }
}

pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let read = || anyhow::Ok(serde_json::from_slice(&fs::read(path)?)?);
    read().with_context(|| format!("cannot read {}", path.display()))
}

/// What is more likely a mistyped path than a name is never sent.
fn fetch(given: &Path) -> Result<PathBuf> {
    let name = given.to_str().and_then(Name::parse);
    let Some(name) = name.filter(|name| name.owner().is_some_and(|owner| !Path::new(owner).is_dir())) else {
        bail!("nor is it a Hugging Face name, which has the form OWNER/NAME")
    };
    let hub = Hub::from_environment()?;
    match hub.snapshot(&name, Wanted::Layers)?.gguf {
        Some(file) => Ok(file),
        // A folder's tokenizer is in files of its own.
        None => Ok(hub.snapshot(&name, Wanted::Copy)?.folder),
    }
}

/// candle refuses a whole file for one type that it lacks, such as IQ4_XS, so it is told that there are no tensors.
fn read_keys(path: &Path) -> Result<Content> {
    const TENSOR_COUNT: std::ops::Range<usize> = 8..16;
    let mut start = Vec::new();
    File::open(path)?.take(MOST_KEY_BYTES).read_to_end(&mut start)?;
    start.get_mut(TENSOR_COUNT).context("the file has no header")?.fill(0);
    Content::read(&mut Cursor::new(start))
        .with_context(|| format!("cannot read the keys of {}", path.display()))
}
