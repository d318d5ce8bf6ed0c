//! A model's `config.json`, and what it says of the model's layers.

use std::path::{Path, PathBuf};

use serde_json::{Map, Value};

use super::error::Result;
use super::json::Section;
use super::layer::last_part;
use super::read::{ExtraStep, Method};
use super::settings::Settings;

pub(super) const CONFIG_FILE: &str = "config.json";
/// Where a multimodal model keeps its language model's keys.
pub(super) const INNER_CONFIGS: [&str; 4] =
    ["text_config", "llm_config", "language_config", "thinker_config"];

#[derive(Debug)]
pub(super) struct Config {
    pub folder: PathBuf,
    pub model: Option<Section>,
    /// An error here belongs to the quantised layers alone: the others can still be read.
    pub method: Result<Option<Method>>,
    pub extra_step: Option<ExtraStep>,
}

impl Config {
    pub fn read(folder: &Path) -> Result<Self> {
        let model = Section::read_if_present(&folder.join(CONFIG_FILE))?;
        let (method, extra_step) = match Settings::find(folder, model.as_ref())? {
            Some(settings) => (Method::parse(&settings).map(Some), ExtraStep::find(&settings.keys)),
            None => (Ok(None), None),
        };
        Ok(Self { folder: folder.to_owned(), model, method, extra_step })
    }

    /// The model's keys, and then those of the language model inside it.
    pub fn levels(&self) -> impl Iterator<Item = &Map<String, Value>> {
        let outermost = self.model.as_ref().map(|model| &model.entries);
        std::iter::successors(outermost, |level| {
            INNER_CONFIGS.iter().find_map(|key| level.get(*key)?.as_object())
        })
    }

    /// Whether the model, or the language model inside it, has one of these types.
    pub fn is_one_of(&self, model_types: &[&str]) -> bool {
        let mut own = self.levels().filter_map(|level| level.get("model_type")?.as_str());
        own.any(|own| model_types.iter().any(|model_type| model_type.eq_ignore_ascii_case(own.trim())))
    }

    /// A size of the language model, under the first of `keys` that it has.
    pub fn size(&self, keys: &[&str]) -> Option<usize> {
        let under = |key: &&str| self.levels().filter_map(|level| level.get(*key)?.as_u64()).last();
        keys.iter().find_map(under)?.try_into().ok()
    }

    /// Whether an unquantised layer is one of GPT-2's `Conv1D`s, which are stored as `[K, N]`.
    pub fn is_transposed(&self, layer: &str) -> bool {
        ["c_attn", "q_attn", "c_proj", "c_fc"].contains(&last_part(layer))
            && self.is_one_of(&["gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp"])
    }

    /// How many runs of a layer's rows were quantised apart. MiMo's fused QKV has one for each key-value head.
    pub fn row_shards(&self, layer: &str) -> usize {
        let mut types = self.levels().filter_map(|level| level.get("model_type")?.as_str());
        let is_sharded =
            last_part(layer) == "qkv_proj" && types.any(|own| own.to_lowercase().starts_with("mimo"));
        self.size(&["num_key_value_heads"]).filter(|&heads| is_sharded && heads > 0).unwrap_or(1)
    }
}
