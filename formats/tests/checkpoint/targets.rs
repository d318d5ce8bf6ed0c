//! Which of compressed-tensors' groups a layer takes.

use lowbit_formats::ActivationScaling;
use lowbit_formats::checkpoint::{Checkpoint, CheckpointError, Dtype};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use regex_lite::Regex;
use serde_json::{Value, json};

use crate::model::{LAYER, Model, assert_error, rows};
use crate::samples::{INPUT, WHOLE, bytes, int4, static_input};

const SHAPE: [usize; 2] = [8, 192];

/// Groups of 96 and of 128 give the same shapes, so only the targets tell these two apart.
fn lookalikes() -> [Model; 2] {
    [96, 128].map(|size| int4(SHAPE, size).symmetric().pack_quantized())
}

/// Whether a layer that was written as `stored` reads as that, given each group's target and a model of its scheme.
fn reads_rightly(name: &str, stored: &Model, groups: &[(&str, &Model)]) -> Result<bool, CheckpointError> {
    let mut model = Model::default().set("quant_method", "compressed-tensors").and(name, stored);
    for (number, (target, scheme)) in groups.iter().enumerate() {
        let mut group = scheme.config["quantization_config"]["config_groups"]["group_0"].clone();
        group["targets"] = json!([target]);
        model = model.set(&format!("config_groups/group_{number}"), group);
    }
    Ok(rows(&Checkpoint::open(model.save().path())?.linear(name)?) == stored.expected)
}

#[test]
fn names_outrank_patterns_in_the_order_of_their_text_and_those_classes() {
    let [right, wrong] = &lookalikes();
    let ranked = [LAYER, "re:.*layers.0", "re:.*mlp", "re:model", "Linear"];
    for (place, higher) in ranked.iter().enumerate() {
        for lower in &ranked[place + 1..] {
            for groups in [[(*higher, right), (*lower, wrong)], [(*lower, wrong), (*higher, right)]] {
                assert!(reads_rightly(LAYER, right, &groups).unwrap(), "{higher} over {lower}");
            }
        }
    }
}

#[test]
fn a_group_that_the_tensors_do_not_fit_gives_way() {
    let stored = int4(SHAPE, 64).symmetric().pack_quantized();
    let with_int4_x = |model: Model| model.set(INPUT, json!({"num_bits": 4}));
    for other in [
        int4(SHAPE, 32).symmetric().pack_quantized(),
        int4(SHAPE, 64).pack_quantized(),
        bytes(SHAPE, [1, 64]).symmetric().pack_quantized(),
        bytes(SHAPE, [1, WHOLE]).float_quantized(),
        with_int4_x(bytes(SHAPE, [1, 64]).pack_quantized()),
    ] {
        assert!(reads_rightly(LAYER, &stored, &[("re:.*mlp", &stored), ("re:.*layers", &other)]).unwrap());
    }
    let unread = with_int4_x(stored.clone());
    assert_error(
        reads_rightly(LAYER, &stored, &[("Linear", &stored), (LAYER, &unread)]),
        &["input_activations"],
    );
    assert_error(
        reads_rightly(LAYER, &stored, &[("a", &stored), ("b", &stored)]),
        &["none of the `config_groups`"],
    );
}

#[test]
fn embeddings_have_a_class_of_their_own() {
    let [embedding, linear] = &lookalikes();
    let groups = [("Embedding", embedding), ("Linear", linear)];
    for (name, stored) in [
        ("model.embed_tokens", embedding),
        ("transformer.wte", embedding),
        ("lm_head", linear),
        (LAYER, linear),
    ] {
        assert!(reads_rightly(name, stored, &groups).unwrap(), "{name}");
    }
    let other = int4(SHAPE, 32).pack_quantized();
    assert!(reads_rightly("tokens", &other, &[("Embedding", &other), ("Linear", linear)]).unwrap());
}

#[test]
fn targets_may_use_the_names_that_modules_have_once_loaded() {
    let [right, wrong] = &lookalikes();
    for target in ["model.language_model.layers.0.up", r"re:model\.language_model\."] {
        let groups = [(target, right), ("Linear", wrong)];
        assert!(reads_rightly("language_model.model.layers.0.up", right, &groups).unwrap(), "{target}");
    }
}

#[test]
fn look_around_is_refused_only_where_it_decides() {
    let ([first, second], other) = (&lookalikes(), &int4(SHAPE, 32).pack_quantized());
    for stored in [first, other] {
        assert!(reads_rightly(LAYER, stored, &[("re:(?!.*mtp).*mlp", first), ("Linear", other)]).unwrap());
    }
    assert!(reads_rightly(LAYER, second, &[("re:(?!x).*attn", first), ("Linear", second)]).unwrap());
    assert_error(
        reads_rightly(LAYER, first, &[("re:(?!x).*mlp", first), ("Linear", second)]),
        &["re:(?!x).*mlp"],
    );
}

#[test]
fn a_pattern_targets_exactly_the_names_that_it_matches() {
    let ([targeted, other], rng) = (&lookalikes(), &mut StdRng::seed_from_u64(1));
    let pieces = [
        "a",
        "b",
        "1",
        ".",
        r"\.",
        ".*",
        ".+",
        "a*",
        "b?",
        "1+",
        "a{0,2}",
        "[ab]",
        r"[^\]a]",
        "[|)]?",
        r"\d",
        r"\b",
        "$",
        "|",
        "(a|b)",
        "(ab)",
        "(?:a.)?",
        "(a(b|1))*",
        "(?i)A",
        r"\x61",
        "a+?",
    ];
    let names = ["a.b", "ab.1", "a.a.b1", "b.11", "aab.a", "1.ab"];
    let mut matches = 0;
    for _ in 0..300 {
        let pattern: String = (0..rng.random_range(1..5)).map(|_| *pieces.choose(rng).unwrap()).collect();
        let name = names.choose(rng).unwrap();
        let expected = Regex::new(&format!("^(?:{pattern})")).unwrap().is_match(name);
        let groups = [(&*format!("re:{pattern}"), targeted), ("Linear", other)];
        assert_eq!(reads_rightly(name, targeted, &groups).unwrap(), expected, "{pattern} on {name}");
        matches += usize::from(expected);
    }
    assert!((30..270).contains(&matches), "{matches} matched");
}

#[test]
fn a_group_may_be_a_presets_name() {
    let shape = [136, 256];
    let preset = |model: Model, name: &str| {
        model.set("config_groups", json!({name: ["Linear"], "UNQUANTIZED": ["lm_head"]}))
    };
    for (name, model, scaling) in [
        ("W4A16", int4(shape, 128).symmetric().pack_quantized(), None),
        ("w4a16_asym", int4(shape, 128).pack_quantized(), None),
        ("W8A16", bytes(shape, [1, 128]).symmetric().pack_quantized(), None),
        ("W8A16", bytes(shape, [1, WHOLE]).symmetric().pack_quantized(), None),
        (
            "FP8",
            static_input(bytes(shape, [WHOLE; 2]).float_quantized(), 2.0),
            Some(ActivationScaling::Static(2.0)),
        ),
        ("FP8_DYNAMIC", bytes(shape, [1, WHOLE]).float_quantized(), Some(ActivationScaling::Token)),
        ("FP8_BLOCK", bytes(shape, [128, 128]).float_quantized(), Some(ActivationScaling::Block)),
    ] {
        assert_eq!(preset(model, name).check(name).activations(), scaling, "{name}");
    }
    assert_error(preset(int4(shape, 128).pack_quantized(), "W4A8").load(), &["config_groups", "`W4A8`"]);
}

#[test]
fn a_plain_layer_whose_x_or_y_is_quantised_is_refused() {
    let group =
        |key: &str| json!({"g": {"targets": ["Linear"], "weights": Value::Null, key: {"num_bits": 8}}});
    let model = |key| {
        int4(SHAPE, 1)
            .plain(Dtype::BF16)
            .set("quant_method", "compressed-tensors")
            .set("config_groups", group(key))
    };
    for key in ["input_activations", "output_activations"] {
        assert_error(model(key).load(), &[&format!("g.{key}"), LAYER]);
        model(key).set("ignore", json!(["re:.*down_proj"])).check("ignored");
    }
    let cached = model("output_activations");
    let folder = cached.clone().and("self_attn.k_proj", &cached).save();
    let keys = Checkpoint::open(folder.path()).unwrap().linear("self_attn.k_proj").unwrap();
    assert!(rows(&keys) == cached.expected);
}
