//! What the model needs to know besides its weights.

use std::f64::consts::TAU;

use anyhow::{Context, Result, bail, ensure};
use candle_core::quantized::gguf_file::Content;
use lowbit::Checkpoint;
use serde::Deserialize;
use serde_json::Value;

/// Far beyond any model's, and small enough that a damaged size cannot exhaust memory.
const WIDEST_HEAD: usize = 4096;
const USUAL_THETA: f64 = 10_000.0;

pub struct Config {
    pub blocks: usize,
    pub query_heads: usize,
    pub key_heads: usize,
    pub head_size: usize,
    pub epsilon: f32,
    /// The most tokens that the model was made for.
    pub context: usize,
    /// Whether each head of q and k has a norm, as in Qwen3.
    pub normalizes_heads: bool,
    /// RoPE's radians for each position, for each pair of a head's columns.
    pub frequencies: Vec<f64>,
}

#[derive(Deserialize)]
struct Json {
    hidden_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    rms_norm_eps: f32,
    max_position_embeddings: usize,
    rope_theta: Option<f64>,
    rope_scaling: Option<Value>,
    /// Newer files have this in place of those two.
    rope_parameters: Option<Value>,
}

impl Config {
    pub fn from_json(all: Value) -> Result<Self> {
        let normalizes_heads = match all["model_type"].as_str().context("the config has no `model_type`")? {
            "llama" => false,
            "qwen3" | "qwen3_moe" => true,
            other => bail!("the model's type is `{other}`, but this example runs llama, qwen3 and qwen3_moe"),
        };
        let activation = all["hidden_act"].as_str().unwrap_or("silu");
        ensure!(activation == "silu", "the activation is `{activation}`, but this example has only silu");
        ensure!(all["use_sliding_window"] != true, "this example has no sliding window");

        let json: Json = serde_json::from_value(all).context("cannot read the config")?;
        let head_size = json.head_dim.unwrap_or(json.hidden_size / json.num_attention_heads.max(1));
        let rope = json.rope_scaling.or(json.rope_parameters).unwrap_or_default();
        let theta = rope["rope_theta"].as_f64().or(json.rope_theta).unwrap_or(USUAL_THETA);
        let mut frequencies = frequencies(theta, head_size)?;
        match rope["rope_type"].as_str().or(rope["type"].as_str()).unwrap_or("default") {
            "default" => {}
            "llama3" => slow_as_llama3(&mut frequencies, &rope)?,
            other => bail!("RoPE is scaled by `{other}`, but this example has only llama3's scaling"),
        }
        Self {
            blocks: json.num_hidden_layers,
            query_heads: json.num_attention_heads,
            key_heads: json.num_key_value_heads.unwrap_or(json.num_attention_heads),
            head_size,
            epsilon: json.rms_norm_eps,
            context: json.max_position_embeddings,
            normalizes_heads,
            frequencies,
        }
        .checked()
    }

    pub fn from_gguf(keys: &Content, checkpoint: &Checkpoint) -> Result<Self> {
        let architecture = architecture(keys)?;
        let normalizes_heads = match architecture {
            "llama" => false,
            "qwen3" | "qwen3moe" => true,
            other => bail!("the architecture is `{other}`, but this example runs llama, qwen3 and qwen3moe"),
        };
        let key = |name: &str| {
            let name = format!("{architecture}.{name}");
            keys.metadata.get(&name).with_context(|| format!("the file has no key `{name}`"))
        };
        let size = |name: &str| anyhow::Ok(usize::try_from(key(name)?.to_u64()?)?);
        if let Ok(scaling) = key("rope.scaling.type") {
            let scaling = scaling.to_string()?;
            ensure!(
                scaling == "none",
                "RoPE is scaled by `{scaling}`, but this example has only llama3's scaling"
            );
        }

        let query_heads = size("attention.head_count")?;
        let head_size =
            size("attention.key_length").unwrap_or(size("embedding_length")? / query_heads.max(1));
        let theta = key("rope.freq_base").map_or(Ok(USUAL_THETA), |theta| theta.to_f32().map(f64::from))?;
        let mut frequencies = frequencies(theta, head_size)?;
        // Llama 3's scaling is stored as a divisor for each frequency.
        if let Ok(divisors) = checkpoint.tensor("rope_freqs.weight") {
            ensure!(
                divisors.shape() == [frequencies.len()],
                "`rope_freqs` does not have half a head's columns"
            );
            frequencies
                .iter_mut()
                .zip(divisors.to_f32()?)
                .for_each(|(frequency, by)| *frequency /= f64::from(by));
        }
        Self {
            blocks: size("block_count")?,
            query_heads,
            key_heads: size("attention.head_count_kv").unwrap_or(query_heads),
            head_size,
            epsilon: key("attention.layer_norm_rms_epsilon")?.to_f32()?,
            context: size("context_length")?,
            normalizes_heads,
            frequencies,
        }
        .checked()
    }

    fn checked(self) -> Result<Self> {
        let Self { query_heads, key_heads, .. } = self;
        ensure!(
            query_heads > 0 && query_heads.is_multiple_of(key_heads),
            "{query_heads} query heads cannot share {key_heads} key heads"
        );
        Ok(self)
    }
}

pub fn architecture(keys: &Content) -> Result<&str> {
    Ok(keys.metadata.get("general.architecture").context("the file names no architecture")?.to_string()?)
}

fn frequencies(theta: f64, head_size: usize) -> Result<Vec<f64>> {
    ensure!(
        head_size.is_multiple_of(2) && (2..=WIDEST_HEAD).contains(&head_size),
        "a head has {head_size} columns, but needs an even number up to {WIDEST_HEAD}"
    );
    Ok((0..head_size / 2).map(|pair| theta.powf(-2.0 * pair as f64 / head_size as f64)).collect())
}

/// Pairs that turn only a few times within the original context are slowed, and those that turn often are not.
fn slow_as_llama3(frequencies: &mut [f64], rope: &Value) -> Result<()> {
    let number = |name: &str| rope[name].as_f64().with_context(|| format!("RoPE's scaling has no `{name}`"));
    let (few, many) = (number("low_freq_factor")?, number("high_freq_factor")?);
    let (factor, context) = (number("factor")?, number("original_max_position_embeddings")?);
    for frequency in frequencies {
        let turns = context * *frequency / TAU;
        let kept = ((turns - few) / (many - few)).clamp(0.0, 1.0);
        *frequency *= kept + (1.0 - kept) / factor;
    }
    Ok(())
}
