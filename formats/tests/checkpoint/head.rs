//! `lm_head` is the stored head if there is one, and the embeddings only if the model ties them.

use lowbit_formats::Weights;
use lowbit_formats::checkpoint::{Checkpoint, CheckpointError, Dtype};
use serde_json::{Value, json};

use crate::model::{Model, Tensor, assert_error, rows};
use crate::samples::int4;

fn matrix(seed: usize) -> Model {
    int4([8, 16], 1).reseeded(seed as u64).plain(Dtype::F16)
}

fn model(config: &Value, layers: &[&str]) -> Model {
    let empty = Model { config: config.clone(), ..Model::default() };
    layers.iter().enumerate().fold(empty, |model, (seed, name)| model.and(name, &matrix(seed)))
}

fn read(model: &Model, name: &str) -> Result<Weights, CheckpointError> {
    Checkpoint::open(model.save().path())?.linear(name)
}

/// Checks that the head is the first of `layers`.
#[track_caller]
fn check(config: &Value, layers: &[&str]) {
    for name in ["lm_head", "lm_head.weight", "language_model.lm_head"] {
        let head = read(&model(config, layers), name).unwrap_or_else(|error| panic!("{config}: {error}"));
        assert!(rows(&head) == matrix(0).expected, "{config}, {layers:?}");
    }
}

#[test]
fn a_stored_head_wins_under_any_prefix() {
    for config in [json!({"tie_word_embeddings": true}), json!({"tie_word_embeddings": false}), json!({})] {
        for head in ["lm_head", "language_model.lm_head", "model.language_model.lm_head", "chat.lm_head"] {
            check(&config, &[head, "language_model.model.embed_tokens"]);
        }
        check(&config, &["thinker.lm_head", "talker.lm_head", "thinker.model.embed_tokens"]);
    }
}

#[test]
fn the_config_or_the_model_types_default_ties() {
    for config in [
        json!({"model_type": "llama", "tie_word_embeddings": true}),
        json!({"tie_word_embeddings": false, "text_config": {"tie_word_embeddings": true}}),
        json!({"tie_word_embeddings": true, "text_config": {"tie_word_embeddings": false}}),
        json!({"llm_config": {"tie_word_embeddings": true}}),
        json!({"model_type": "gemma2"}),
        json!({"model_type": "whisper"}),
        json!({"model_type": "llava", "text_config": {"model_type": "gemma"}}),
    ] {
        check(&config, &["model.embed_tokens"]);
    }
    for config in [
        json!({}),
        json!({"model_type": "llama"}),
        json!({"model_type": "gemma2", "tie_word_embeddings": false}),
        json!({"model_type": "gemma3", "text_config": {"tie_word_embeddings": false}}),
        json!({"model_type": "llava", "text_config": {"model_type": "llama"}}),
    ] {
        assert_error(
            read(&model(&config, &["model.embed_tokens"]), "lm_head"),
            &["lm_head", "tie_word_embeddings"],
        );
    }
}

#[test]
fn a_tied_head_finds_the_embeddings_of_tokens_and_keeps_its_own_bias() {
    let tied = json!({"tie_word_embeddings": true});
    check(&tied, &["transformer.wte", "transformer.wpe"]);
    check(&tied, &["transformer.word_embeddings"]);
    check(&tied, &["backbone.embeddings"]);
    check(&tied, &["model.embed_tokens", "model.layers.61.embed_tokens", "audio_tower.embed_tokens"]);
    let biased = model(&tied, &["embed_tokens"])
        .beside("llm.lm_head.bias", Tensor::floats(Dtype::F32, &[8], &[2.0; 8]));
    assert_eq!(read(&biased, "lm_head").unwrap().bias(), Some(&[2.0; 8][..]));
}

#[test]
fn a_head_in_doubt_is_never_the_embeddings() {
    let tied = json!({"tie_word_embeddings": true});
    let head = |model: Model| read(&model, "lm_head");
    assert_error(
        head(model(&tied, &["a.lm_head", "b.lm_head", "embed_tokens"])),
        &["`a.lm_head`, `b.lm_head`"],
    );
    assert_error(
        head(model(&tied, &["a.embed_tokens", "b.embed_tokens"])),
        &["`a.embed_tokens`, `b.embed_tokens`"],
    );
    assert_error(head(model(&tied, &["model.up_proj"])), &["embeddings"]);
    for unknown in ["lm_head.trellis", "language_model.lm_head.B"] {
        let stored = Tensor::integers(Dtype::I32, &[1, 1], [0]);
        assert_error(head(model(&tied, &["embed_tokens"]).beside(unknown, stored)), &[unknown]);
    }
}
