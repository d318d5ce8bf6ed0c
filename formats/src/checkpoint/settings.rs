//! Finds the quantiser's settings: in `config.json`, and in the files that quantisers write beside it.

use std::path::Path;

use super::error::Result;
use super::json::Section;
use super::read::method_named;

/// The quantisers' own files, each with the methods that write it. It implies the first.
const SIDE_FILES: [(&str, &[&str]); 4] = [
    ("quantize_config.json", &["gptq", "awq", "auto-round", "fp8"]),
    ("quant_config.json", &["awq", "gptq"]),
    ("quantization_config.json", &["auto-round"]),
    ("hf_quant_config.json", &["modelopt"]),
];

/// What Mistral's own format has in place of `config.json`.
const MISTRAL_FILE: &str = "params.json";

pub(super) struct Settings {
    pub keys: Section,
    /// The method, should the keys name none.
    pub implied: Option<&'static str>,
}

impl Settings {
    pub fn find(folder: &Path, model: Option<&Section>) -> Result<Option<Self>> {
        let mut found = match model {
            Some(model) => Self::inside(model)?,
            None => Self::of_mistral(folder)?,
        };
        let named = found
            .as_ref()
            .and_then(|found| method_named(&found.keys).ok()?.or(found.implied.map(Into::into)));
        // Another method's file was left by an earlier step, and says nothing of these weights.
        let applies = |methods: &[&str]| named.as_deref().is_none_or(|named| methods.contains(&named));
        for (file, methods) in SIDE_FILES.into_iter().filter(|(_, methods)| applies(methods)) {
            let Some(beside) = Section::read_if_present(&folder.join(file))? else { continue };
            let beside = beside.section("quantization").ok().flatten().unwrap_or(beside);
            match &mut found {
                Some(found) => {
                    found.keys.fallback = Some(Box::new(beside));
                    found.implied.get_or_insert(methods[0]);
                }
                None => found = Some(Self { keys: beside, implied: Some(methods[0]) }),
            }
            break;
        }
        Ok(found)
    }

    fn inside(model: &Section) -> Result<Option<Self>> {
        if let Some(mut keys) = model.section("quantization_config")? {
            // Some of ModelOpt's releases put all of `hf_quant_config.json` here.
            keys.fallback = keys.section("quantization").ok().flatten().map(Box::new);
            let implied = keys.name(&["quant_algo"]).ok().flatten().map(|_| "modelopt");
            return Ok(Some(Self { keys, implied }));
        }
        if let Some(keys) = model.section("compression_config")? {
            return Ok(Some(Self { keys, implied: Some("compressed-tensors") }));
        }
        model.section("text_config")?.map_or(Ok(None), |text_model| Self::inside(&text_model))
    }

    fn of_mistral(folder: &Path) -> Result<Option<Self>> {
        let Some(model) = Section::read_if_present(&folder.join(MISTRAL_FILE))? else { return Ok(None) };
        match model.section("quantization")? {
            Some(keys) => Ok(Some(Self { keys, implied: Some("fp8") })),
            None => Self::inside(&model),
        }
    }
}
