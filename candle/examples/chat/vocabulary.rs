//! How a conversation becomes tokens: the model's own chat template and tokenizer.

use std::fs;
use std::path::Path;

use anyhow::{Context, Error, Result, bail};
use candle_core::quantized::gguf_file::{self, Content};
use candle_core::quantized::tokenizer::TokenizerFromGguf;
use minijinja::{Environment, ErrorKind, context};
use serde::Serialize;
use serde_json::Value;
use tokenizers::Tokenizer;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::digits::Digits;
use tokenizers::pre_tokenizers::sequence::Sequence;

use crate::source::{Files, Source, read_json};

const NO_TEMPLATE: &str = "the model has no chat template; choose one that was trained to chat";

#[derive(Serialize)]
pub struct Message {
    pub role: &'static str,
    pub content: String,
}

pub struct Vocabulary {
    pub tokenizer: Tokenizer,
    /// The tokens that end an answer.
    pub ends: Vec<u32>,
    template: String,
    bos_token: String,
    eos_token: String,
}

impl Vocabulary {
    pub fn read(source: &Source, tokenizer: Option<&Path>) -> Result<Self> {
        let given = tokenizer.map(read_tokenizer).transpose()?;
        match &source.files {
            Files::Folder(folder) => Self::in_folder(
                folder,
                given.map_or_else(|| read_tokenizer(&folder.join("tokenizer.json")), Ok)?,
            ),
            Files::Gguf { keys, .. } => Self::in_gguf(keys, given.map_or_else(|| tokenizer_in(keys), Ok)?),
        }
    }

    fn in_folder(folder: &Path, tokenizer: Tokenizer) -> Result<Self> {
        let settings: Value = read_json(&folder.join("tokenizer_config.json"))?;
        let token = |name: &str| {
            settings[name].as_str().or(settings[name]["content"].as_str()).unwrap_or("").to_owned()
        };
        let template = match folder.join("chat_template.jinja") {
            file if file.exists() => fs::read_to_string(file)?,
            _ => settings["chat_template"].as_str().context(NO_TEMPLATE)?.to_owned(),
        };
        let mut ends = Vec::from_iter(tokenizer.token_to_id(&token("eos_token")));
        for file in ["config.json", "generation_config.json"].map(|name| folder.join(name)) {
            if file.exists() {
                let ids = &read_json::<Value>(&file)?["eos_token_id"];
                let ids = ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice);
                ends.extend(ids.iter().filter_map(|id| u32::try_from(id.as_u64()?).ok()));
            }
        }
        Ok(Self { tokenizer, ends, template, bos_token: token("bos_token"), eos_token: token("eos_token") })
    }

    fn in_gguf(keys: &Content, tokenizer: Tokenizer) -> Result<Self> {
        let id = |name: &str| keys.metadata.get(&format!("tokenizer.ggml.{name}_token_id"))?.to_u32().ok();
        let token = |name| id(name).and_then(|id| tokenizer.id_to_token(id)).unwrap_or_default();
        let template =
            keys.metadata.get("tokenizer.chat_template").context(NO_TEMPLATE)?.to_string()?.clone();
        // Some files of Llama 3 name only the end of a text, and not that of a turn.
        let ends =
            ["eos", "eot", "eom"].into_iter().filter_map(id).chain(tokenizer.token_to_id("<|eot_id|>"));
        Ok(Self {
            ends: ends.collect(),
            template,
            bos_token: token("bos"),
            eos_token: token("eos"),
            tokenizer,
        })
    }

    /// The tokens up to where the next answer begins.
    pub fn encode(&self, messages: &[Message]) -> Result<Vec<u32>> {
        // Templates are written for transformers, which sets Jinja up like this.
        let mut jinja = Environment::new();
        jinja.set_trim_blocks(true);
        jinja.set_lstrip_blocks(true);
        jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        jinja.add_function("raise_exception", |cause: String| {
            Err::<(), _>(minijinja::Error::new(ErrorKind::InvalidOperation, cause))
        });
        let Self { bos_token, eos_token, .. } = self;
        let variables = context! { messages, bos_token, eos_token, add_generation_prompt => true };
        let text = jinja.render_str(&self.template, variables).context("the chat template failed")?;
        // The template has written any special tokens.
        Ok(self.tokenizer.encode(text, false).map_err(Error::from_boxed)?.get_ids().to_vec())
    }
}

fn read_tokenizer(path: &Path) -> Result<Tokenizer> {
    Tokenizer::from_file(path)
        .map_err(Error::from_boxed)
        .with_context(|| format!("cannot read {}", path.display()))
}

/// candle splits text as GPT-2 does wherever it does not know the file's way, which would give other tokens.
fn tokenizer_in(keys: &Content) -> Result<Tokenizer> {
    const SPLITTING: &str = "tokenizer.ggml.pre";
    match keys.metadata.get(SPLITTING).map_or(Ok("default"), |name| name.to_string().map(String::as_str))? {
        "qwen2" => Ok(Tokenizer::from_gguf(keys)?),
        "llama-bpe" | "llama3" => {
            let mut metadata = keys.metadata.clone();
            metadata.insert(SPLITTING.into(), gguf_file::Value::String("llama3".into()));
            metadata.insert("tokenizer.ggml.ignore_merges".into(), gguf_file::Value::Bool(true));
            Ok(Tokenizer::from_gguf(&Content { metadata, tensor_infos: Default::default(), ..*keys })?)
        }
        "smollm" => {
            let mut tokenizer = Tokenizer::from_gguf(keys)?;
            let steps = vec![Digits::new(true).into(), ByteLevel::new(false, true, true).into()];
            tokenizer.with_pre_tokenizer(Some(Sequence::new(steps)));
            Ok(tokenizer)
        }
        other => {
            bail!("this example cannot build the file's tokenizer, `{other}`; give one with --tokenizer")
        }
    }
}
