//! Groups a model's layers, by their names, as an engine would launch them.

use std::collections::{BTreeMap, HashMap};

/// Layers that share an input, and run as one whose outputs are side by side.
const FUSED: [[&str; 3]; 5] = [
    ["q_proj", "k_proj", "v_proj"],
    ["attn_q", "attn_k", "attn_v"],
    ["query", "key", "value"],
    ["wq", "wk", "wv"],
    ["q", "k", "v"],
];
/// A gate, and the layer that it multiplies.
const GATED: [[&str; 2]; 4] =
    [["gate_proj", "up_proj"], ["ffn_gate", "ffn_up"], ["w1", "w3"], ["wi_0", "wi_1"]];
/// The layer that holds both, gate rows first.
const GATE_AND_UP: &str = "gate_up_proj";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Form {
    Alone,
    Fused,
    Gated,
    GateAndUp,
}

/// The layers of one launch.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Block {
    pub form: Form,
    /// The module that holds the parts, with its dot; or one for each expert.
    pub modules: Vec<String>,
    /// The last part of each layer's name.
    pub parts: Vec<String>,
    /// Whether the modules are experts that run in one launch.
    pub routed: bool,
}

impl Block {
    /// A name for each module, such as `layers.0.mlp.gate_proj+up_proj`.
    pub fn names(&self) -> impl Iterator<Item = String> {
        self.modules.iter().map(|module| format!("{module}{}", self.parts.join("+")))
    }

    /// The name of each of its layers.
    pub fn layers(&self) -> impl Iterator<Item = String> {
        self.modules.iter().flat_map(|module| self.parts.iter().map(move |part| format!("{module}{part}")))
    }

    pub fn is_of_experts(&self) -> bool {
        stack_of(&self.modules[0]).is_some()
    }

    /// Blocks that do the same work in more launches: each expert's, or else each part's.
    pub fn split(&self) -> Vec<Self> {
        let of_module =
            |module: &String| Self { modules: vec![module.clone()], routed: false, ..self.clone() };
        let of_part = |part: &String| Self { form: Form::Alone, parts: vec![part.clone()], ..self.clone() };
        match (self.routed, self.form) {
            (true, _) => self.modules.iter().map(of_module).collect(),
            (false, Form::Alone) => Vec::new(),
            (false, Form::Fused | Form::Gated | Form::GateAndUp) => self.parts.iter().map(of_part).collect(),
        }
    }
}

/// Every layer is in exactly one block. `names` has its numbers in numerical order.
pub fn blocks(names: &[&str]) -> Vec<Block> {
    let mut modules = BTreeMap::<usize, (&str, Vec<&str>)>::new();
    let mut places = HashMap::new();
    for (place, name) in names.iter().enumerate() {
        let (module, part) = name.split_at(name.rfind('.').map_or(0, |dot| dot + 1));
        modules.entry(*places.entry(module).or_insert(place)).or_insert((module, Vec::new())).1.push(part);
    }

    let (mut blocks, mut stacks) = (Vec::<Block>::new(), HashMap::new());
    for (module, parts) in modules.into_values() {
        for (form, parts) in launches(parts) {
            let stack = stack_of(module);
            let place = stack
                .map_or(blocks.len(), |stack| *stacks.entry((stack, parts.clone())).or_insert(blocks.len()));
            if place == blocks.len() {
                let parts = parts.into_iter().map(str::to_owned).collect();
                blocks.push(Block { form, modules: Vec::new(), parts, routed: stack.is_some() });
            }
            blocks[place].modules.push(module.to_owned());
        }
    }
    blocks
}

/// `mlp.experts` for the module `mlp.experts.7.`.
fn stack_of(module: &str) -> Option<&str> {
    let (stack, number) = module.strip_suffix('.')?.rsplit_once('.')?;
    (stack.rsplit('.').next() == Some("experts") && number.parse::<usize>().is_ok()).then_some(stack)
}

/// The launches of one module's layers.
fn launches(mut parts: Vec<&str>) -> Vec<(Form, Vec<&str>)> {
    let fused = FUSED.iter().map(|group| (Form::Fused, &group[..]));
    let gated = GATED.iter().map(|group| (Form::Gated, &group[..]));
    let mut launches = Vec::new();
    for (form, group) in fused.chain(gated).chain([(Form::GateAndUp, &[GATE_AND_UP][..])]) {
        if group.iter().all(|part| parts.contains(part)) {
            parts.retain(|part| !group.contains(part));
            launches.push((form, group.to_vec()));
        }
    }
    launches.extend(parts.into_iter().map(|part| (Form::Alone, vec![part])));
    launches
}
