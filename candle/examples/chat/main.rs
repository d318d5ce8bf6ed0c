//! Chats with a Llama or Qwen3 model, dense or a mixture. The layers are lowbit's, and all else is candle's.

mod attention;
mod candle_layers;
mod config;
mod conversation;
#[allow(dead_code, unused_imports, reason = "it is a module of the `lowbit` program, which uses more of it")]
#[path = "../../../cli/src/hub/mod.rs"]
mod hub;
mod lowbit_layers;
mod model;
mod source;
#[cfg(test)]
mod tests;
mod text;
mod vocabulary;

use std::io::{self, IsTerminal};
use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use candle_core::{DType, Device};
use clap::Parser;
use lowbit::Scheme;

use crate::conversation::{Conversation, Sampling};
use crate::model::Model;
use crate::source::Source;
use crate::vocabulary::Vocabulary;

/// Chats with a Llama or Qwen3 model, dense or a mixture.
#[derive(Parser)]
struct Options {
    /// A folder, a .gguf file, or a Hugging Face name: OWNER/NAME[:GGUF_VARIANT][@REVISION]
    model: PathBuf,
    /// Answer this and stop. Without it, each line of the standard input is a message
    #[arg(long)]
    prompt: Option<String>,
    /// Quantise the blocks' unquantised layers as they load, such as to int8 or int4
    #[arg(long, value_name = "SCHEME")]
    quantize: Option<Scheme>,
    /// Run a GGUF file on candle's own QMatMul, to compare
    #[arg(long, conflicts_with = "quantize")]
    qmatmul: bool,
    /// A tokenizer.json, in place of the model's own
    #[arg(long, value_name = "FILE")]
    tokenizer: Option<PathBuf>,
    /// 0 always takes the likeliest token
    #[arg(long, default_value_t = 0.6)]
    temperature: f64,
    /// The longest answer
    #[arg(long, default_value = "1024")]
    max_tokens: NonZeroUsize,
    /// Use the CPU, although the build has the feature `cuda`
    #[arg(long)]
    cpu: bool,
}

fn main() -> Result<()> {
    let options = Options::parse();
    let temperature = options.temperature;
    ensure!(
        temperature.is_finite() && temperature >= 0.0,
        "the temperature is {temperature}, but must be 0 or more"
    );
    let device = if options.cpu { Device::Cpu } else { Device::cuda_if_available(0)? };
    // candle's CPU cannot multiply bf16 matrices, as attention must.
    let (dtype, place) = if device.is_cpu() { (DType::F32, "the CPU") } else { (DType::BF16, "the GPU") };

    let source = Source::open(&options.model, device, dtype)?;
    let vocabulary = Vocabulary::read(&source, options.tokenizer.as_deref())?;
    let (layers, engine) = if options.qmatmul {
        (candle_layers::load(&source)?, "candle's QMatMul")
    } else {
        (lowbit_layers::load(&source, options.quantize)?, "lowbit")
    };
    let mut model = Model::new(&source, layers)?;
    model.warm_up()?;
    eprintln!("{} blocks, with {engine} on {place}", source.config.blocks);

    let sampling = Sampling { temperature, max_tokens: options.max_tokens.get() };
    let mut conversation = Conversation::new(model, vocabulary, sampling);
    let mut answer =
        |message: &str| conversation.answer(message, &mut io::stdout()).map(|speed| eprintln!("{speed}"));
    if let Some(prompt) = &options.prompt {
        return answer(prompt);
    }
    loop {
        if io::stdin().is_terminal() {
            eprint!("> ");
        }
        let mut line = String::new();
        if io::stdin().read_line(&mut line)? == 0 {
            return Ok(());
        }
        if !line.trim().is_empty() {
            answer(line.trim())?;
        }
    }
}
