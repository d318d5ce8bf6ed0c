//! A model's `config.json`, and the older files that quantisers write beside it.

use std::path::{Path, PathBuf};

use serde_json::{Map, Value};

use super::error::Result;
use super::json::Section;
use super::layer::last_part;
use super::read::Method;

pub(super) const CONFIG_FILE: &str = "config.json";

#[derive(Debug)]
pub(super) struct Config {
    pub folder: PathBuf,
    pub model: Option<Section>,
    /// An error here belongs to the quantised layers alone: the others can still be read.
    pub method: Result<Option<Method>>,
    pub ties_embeddings: bool,
}

impl Config {
    pub fn read(folder: &Path) -> Result<Self> {
        let model = Section::read_if_present(&folder.join(CONFIG_FILE))?;
        let method = match settings(folder, model.as_ref())? {
            Some((settings, default_method)) => Method::parse(&settings, default_method).map(Some),
            None => Ok(None),
        };
        // `transformers` omits the key where it is true.
        let untied = |model: &Section| model.entries.get("tie_word_embeddings") == Some(&Value::Bool(false));
        let ties_embeddings = model.as_ref().is_some_and(|model| !untied(model));
        Ok(Self { folder: folder.to_owned(), model, method, ties_embeddings })
    }

    /// The model's keys, and then those of the language model inside it.
    fn levels(&self) -> impl Iterator<Item = &Map<String, Value>> {
        const INNER: [&str; 4] = ["text_config", "llm_config", "language_config", "thinker_config"];
        let outermost = self.model.as_ref().map(|model| &model.entries);
        std::iter::successors(outermost, |level| INNER.iter().find_map(|key| level.get(*key)?.as_object()))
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
}

/// The quantiser's settings, and the method that their file implies where they name none.
fn settings(folder: &Path, model: Option<&Section>) -> Result<Option<(Section, Option<&'static str>)>> {
    let mut found = None;
    if let Some(model) = model {
        let text_model = model.section("text_config")?;
        found = (model.section("quantization_config")?.map(|settings| (settings, None)))
            .or(model.section("compression_config")?.map(|settings| (settings, Some("compressed-tensors"))));
        if let (None, Some(text_model)) = (&found, text_model) {
            found = text_model.section("quantization_config")?.map(|settings| (settings, None));
        }
    }
    for (file, method) in [("quantize_config.json", "gptq"), ("quant_config.json", "awq")] {
        if let Some(beside) = Section::read_if_present(&folder.join(file))? {
            return Ok(Some(match found {
                Some((mut settings, implied)) => {
                    settings.fallback = Some(Box::new(beside));
                    (settings, implied.or(Some(method)))
                }
                None => (beside, Some(method)),
            }));
        }
    }
    Ok(found)
}
