//! The `config.json` of a quantised model.

use std::collections::{BTreeMap, BTreeSet};

use regex_lite::escape;
use serde_json::{Map, Value, json};

use super::Export;
use super::encode::Recipe;
use super::family::{UNSTORED, expert_parts, tower_of};
use super::patterns::{ending_in, telling_apart};
use super::select::TOWER;
use crate::checkpoint::layer::ends_with_parts;
use crate::quantize::Scheme;

/// `transformers` takes the first group whose pattern has this word for that of all routed experts.
const EXPERTS: &str = r"re:(.*\.)?experts\.\d+\.[^.]+$";

/// The source's config with a `quantization_config`.
pub(super) fn with_quantization(export: &Export) -> Value {
    let quantized: Vec<&str> = export.layers().map(|(name, _)| name).collect();
    // Tools that read no patterns still find the usual name.
    let exceptions = |prefix: &str| {
        let patterns =
            unquantised(export, &quantized).into_iter().map(|pattern| format!("{prefix}{pattern}"));
        ["lm_head".to_owned()].into_iter().chain(patterns).collect::<Vec<_>>()
    };
    let settings = match export.scheme {
        Scheme::Ternary => json!({
            "quant_method": "bitnet",
            "linear_class": "bitlinear",
            "quantization_mode": "offline",
            "modules_to_not_convert": exceptions(""),
        }),
        Scheme::Int4 | Scheme::Int8 => compressed_tensors(export, "pack-quantized", &exceptions("re:")),
        Scheme::Fp8 | Scheme::SparseFp8 => compressed_tensors(export, "float-quantized", &exceptions("re:")),
        Scheme::W8a8 => compressed_tensors(export, "int-quantized", &exceptions("re:")),
        Scheme::Mxfp4 => compressed_tensors(export, "mxfp4-pack-quantized", &exceptions("re:")),
        Scheme::Nvfp4 => compressed_tensors(export, "nvfp4-pack-quantized", &exceptions("re:")),
    };
    let mut config =
        export.source.config.model.as_ref().map(|model| model.entries.clone()).unwrap_or_default();
    config.insert("quantization_config".into(), settings);
    if export.needs_bf16_label() {
        config.remove("torch_dtype");
        config.insert("dtype".into(), "bfloat16".into());
    }
    config.into()
}

/// Regular expressions for every module that is not quantised.
fn unquantised(export: &Export, quantized: &[&str]) -> BTreeSet<String> {
    let skipped = || export.skipped.iter().copied();
    let towers: BTreeSet<_> =
        skipped().filter(|&(_, reason)| reason == TOWER).filter_map(|(name, _)| tower_of(name)).collect();
    let others = skipped()
        .map(|(name, _)| name)
        .filter(|name| !tower_of(name).is_some_and(|tower| towers.contains(tower)));
    let mut patterns = telling_apart(others, quantized);
    patterns.extend(towers.iter().map(|tower| ending_in(&format!(r"{}(\..*)?", escape(tower)))));
    let unstored =
        UNSTORED.iter().filter(|ending| !quantized.iter().any(|name| ends_with_parts(name, ending)));
    patterns.insert(ending_in(&format!(
        "({})",
        unstored.map(|ending| escape(ending)).collect::<Vec<_>>().join("|")
    )));
    patterns
}

/// Each group's targets, and a recipe that stands for it.
fn groups<'e>(export: &'e Export) -> Vec<(Vec<String>, &'e Recipe)> {
    let mut kinds = BTreeMap::<_, (Vec<&str>, &Recipe)>::new();
    for (name, recipe) in export.layers() {
        let is_dense = export.options.lowbit_only || expert_parts(name).is_none();
        kinds.entry((is_dense, recipe.group_size)).or_insert((Vec::new(), recipe)).0.push(name);
    }
    let dense = kinds.iter().filter(|((is_dense, _), _)| *is_dense);
    let commonest = dense.max_by_key(|(_, (names, _))| names.len()).map(|(kind, _)| *kind);
    let targets = |kind: &(bool, _), names: &[&str]| match kind {
        (false, _) => vec![EXPERTS.to_owned()],
        _ if Some(*kind) == commonest => vec!["Linear".to_owned()],
        _ => {
            let others = kinds.iter().filter(|(other, _)| *other != kind).flat_map(|(_, (names, _))| names);
            let patterns = telling_apart(names.iter().copied(), &others.copied().collect::<Vec<_>>());
            patterns.into_iter().map(|pattern| format!("re:{pattern}")).collect()
        }
    };
    let mut ordered: Vec<_> = kinds.iter().collect();
    // Some loaders take the first group that matches, so the class comes last.
    ordered.sort_by_key(|(kind, _)| Some(**kind) == commonest);
    ordered.into_iter().map(|(kind, (names, recipe))| (targets(kind, names), *recipe)).collect()
}

fn compressed_tensors(export: &Export, format: &str, ignore: &[String]) -> Value {
    let group = |(number, (targets, recipe)): (usize, (Vec<String>, &Recipe))| {
        let group = json!({
            "targets": targets,
            "format": if recipe.packs_w8a8 { "pack-quantized" } else { format },
            "weights": weight_arguments(export.scheme, recipe),
            "input_activations": input_arguments(export.scheme, recipe.group_size),
            "output_activations": null,
        });
        (format!("group_{number}"), group)
    };
    let mut settings = json!({
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": format,
        "config_groups": groups(export).into_iter().enumerate().map(group).collect::<Map<_, _>>(),
        "ignore": ignore,
    });
    if export.family.dequantised_on_load {
        settings["dequantize"] = true.into();
    }
    if export.scheme == Scheme::SparseFp8 {
        settings["sparsity_config"] = json!({
            "format": "sparse-24-bitmask",
            "sparsity_structure": "2:4",
            "targets": ["Linear"],
            "ignore": ignore,
        });
    }
    settings
}

fn weight_arguments(scheme: Scheme, &Recipe { group_size, zero_points, .. }: &Recipe) -> Value {
    let (number, bits, grouping) = match scheme {
        Scheme::Int4 => ("int", 4, "group"),
        Scheme::Int8 | Scheme::W8a8 => ("int", 8, "group"),
        Scheme::Fp8 | Scheme::SparseFp8 => ("float", 8, "block"),
        Scheme::Mxfp4 => ("float", 4, "group"),
        Scheme::Nvfp4 => ("float", 4, "tensor_group"),
        Scheme::Ternary => unreachable!("ternary is written as BitNet"),
    };
    let mut arguments = json!({
        "type": number,
        "num_bits": bits,
        "symmetric": !zero_points,
        "dynamic": false,
        "strategy": group_size.map_or("channel", |_| grouping),
        "group_size": group_size.filter(|_| grouping != "block"),
        "block_structure": group_size.filter(|_| grouping == "block").map(|size| [size, size]),
    });
    match scheme {
        Scheme::Mxfp4 => arguments["scale_dtype"] = "torch.uint8".into(),
        Scheme::Nvfp4 => arguments["scale_dtype"] = "torch.float8_e4m3fn".into(),
        _ => {}
    }
    arguments
}

/// `None` where x stays in 16 bits.
fn input_arguments(scheme: Scheme, group_size: Option<usize>) -> Option<Value> {
    let number = match scheme {
        Scheme::Fp8 | Scheme::SparseFp8 => "float",
        Scheme::W8a8 => "int",
        Scheme::Int4 | Scheme::Int8 | Scheme::Ternary | Scheme::Mxfp4 | Scheme::Nvfp4 => return None,
    };
    Some(json!({
        "type": number,
        "num_bits": 8,
        "symmetric": true,
        "dynamic": true,
        "strategy": group_size.map_or("token", |_| "group"),
        "group_size": group_size,
    }))
}
