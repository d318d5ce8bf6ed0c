//! A small model in memory, with the weights that it is meant to hold.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use lowbit_formats::Slice;
use lowbit_formats::checkpoint::{Checkpoint, CheckpointError, Dtype};
use lowbit_formats::{Weights, bf16, f16};
use safetensors::tensor::TensorView;
use serde_json::{Value, json};
use tempfile::TempDir;

pub const LAYER: &str = "model.layers.0.mlp.down_proj";

#[derive(Clone)]
pub struct Tensor {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

impl Tensor {
    pub fn floats(dtype: Dtype, shape: &[usize], values: &[f32]) -> Self {
        let encode = |&value: &f32| match dtype {
            Dtype::F16 => f16::from_f32(value).to_le_bytes().to_vec(),
            Dtype::BF16 => bf16::from_f32(value).to_le_bytes().to_vec(),
            _ => value.to_le_bytes().to_vec(),
        };
        Self { dtype, shape: shape.to_vec(), bytes: values.iter().flat_map(encode).collect() }
    }

    /// Keeps as many low bytes of each value as `dtype` has.
    pub fn integers(dtype: Dtype, shape: &[usize], values: impl IntoIterator<Item = i64>) -> Self {
        let encode = |value: i64| value.to_le_bytes().into_iter().take(dtype.bitsize() / 8);
        Self { dtype, shape: shape.to_vec(), bytes: values.into_iter().flat_map(encode).collect() }
    }

    /// Leaves all but matrices as they are.
    fn transposed_if(self, transposed: bool) -> Self {
        let (&[rows, columns], true) = (&self.shape[..], transposed) else { return self };
        let size = self.dtype.bitsize() / 8;
        let element = |at: usize| &self.bytes[(at % rows * columns + at / rows) * size..][..size];
        let bytes = (0..rows * columns).flat_map(element).copied().collect();
        Self { dtype: self.dtype, shape: vec![columns, rows], bytes }
    }
}

#[derive(Clone, Default)]
pub struct Model {
    pub tensors: BTreeMap<String, Tensor>,
    pub config: Value,
    /// The rows of [`LAYER`], worked out from the format's definition.
    pub expected: Vec<Vec<f64>>,
    pub expected_bias: Option<Vec<f32>>,
}

impl Model {
    pub fn new(settings: Value, [n, k]: [usize; 2], weight: impl Fn(usize, usize) -> f64) -> Self {
        let expected = (0..n).map(|row| (0..k).map(|column| weight(row, column)).collect()).collect();
        Self { config: json!({"quantization_config": settings}), expected, ..Self::default() }
    }

    /// The layers of `experts` as 3-D tensors, whose names are `name` and those that start with it.
    pub fn stack(name: &str, experts: &[Model], transposed: bool) -> Self {
        let stack = |(alone, first): (&String, &Tensor)| {
            let slab = |expert: &Model| expert.tensors[alone].clone().transposed_if(transposed);
            let tensor = Tensor {
                dtype: first.dtype,
                shape: [vec![experts.len()], slab(&experts[0]).shape].concat(),
                bytes: experts.iter().flat_map(|expert| slab(expert).bytes).collect(),
            };
            let part = &alone[LAYER.len() + 1..];
            (
                format!("{name}{}", part.strip_prefix("weight").map_or(format!("_{part}"), str::to_owned)),
                tensor,
            )
        };
        let tensors = experts[0].tensors.iter().map(stack).collect();
        Self { tensors, config: experts[0].config.clone(), ..Self::default() }
    }

    /// One layer from parts that were quantised apart, with each of their tensors joined along its first axis.
    pub fn joined(parts: &[Model]) -> Self {
        let mut whole = parts[0].clone();
        for part in &parts[1..] {
            whole.expected.extend(part.expected.iter().cloned());
            for (name, tensor) in &mut whole.tensors {
                tensor.shape[0] += part.tensors[name].shape[0];
                tensor.bytes.extend(&part.tensors[name].bytes);
            }
        }
        whole
    }

    /// Takes these in place of its `quantization_config`.
    pub fn labelled(mut self, settings: Value) -> Self {
        self.config["quantization_config"] = settings;
        self
    }

    pub fn renamed(self, part: &str, new: &str) -> Self {
        let tensor = self.tensors[&format!("{LAYER}.{part}")].clone();
        self.without(part).with(new, tensor)
    }

    /// Adds a tensor to the layer.
    pub fn with(self, part: &str, tensor: Tensor) -> Self {
        self.beside(&format!("{LAYER}.{part}"), tensor)
    }

    /// Adds a tensor by its full name.
    pub fn beside(mut self, name: &str, tensor: Tensor) -> Self {
        self.tensors.insert(name.to_owned(), tensor);
        self
    }

    /// Adds keys to the model's own config.
    pub fn about(mut self, keys: &Value) -> Self {
        keys.as_object().unwrap().iter().for_each(|(key, value)| self.config[key] = value.clone());
        self
    }

    pub fn without(mut self, part: &str) -> Self {
        self.tensors.remove(&format!("{LAYER}.{part}")).expect("the part exists");
        self
    }

    pub fn edit(mut self, part: &str, change: impl FnOnce(&mut Tensor)) -> Self {
        change(self.tensors.get_mut(&format!("{LAYER}.{part}")).expect("the part exists"));
        self
    }

    /// Sets a key of `quantization_config`, given as a path with slashes.
    pub fn set(mut self, path: &str, value: impl Into<Value>) -> Self {
        *path.split('/').fold(&mut self.config["quantization_config"], |at, key| &mut at[key]) = value.into();
        self
    }

    pub fn with_bias(mut self) -> Self {
        let bias: Vec<f32> = (0..self.expected.len()).map(|row| row as f32 / 4.0 - 3.0).collect();
        self.expected_bias = Some(bias.clone());
        self.with("bias", Tensor::floats(Dtype::F16, &[bias.len()], &bias))
    }

    /// Adds the layer of `other` under a new name.
    pub fn and(mut self, name: &str, other: &Model) -> Self {
        self.tensors
            .extend(other.tensors.iter().map(|(part, tensor)| (part.replace(LAYER, name), tensor.clone())));
        self
    }

    pub fn file_bytes(&self, keep: impl Fn(&str) -> bool) -> Vec<u8> {
        let views = self.tensors.iter().filter(|(name, _)| keep(name)).map(|(name, tensor)| {
            (name, TensorView::new(tensor.dtype, tensor.shape.clone(), &tensor.bytes).unwrap())
        });
        safetensors::serialize(views, None).unwrap()
    }

    pub fn save(&self) -> TempDir {
        let folder = TempDir::new().unwrap();
        fs::write(folder.path().join("model.safetensors"), self.file_bytes(|_| true)).unwrap();
        fs::write(folder.path().join("config.json"), format!("{:#}", self.config)).unwrap();
        folder
    }

    /// Saves each tensor in a shard of its own, `0.safetensors` and up.
    pub fn save_sharded(&self) -> TempDir {
        let folder = self.save();
        fs::remove_file(folder.path().join("model.safetensors")).unwrap();
        let mut index = json!({"metadata": {}});
        for (number, name) in self.tensors.keys().enumerate() {
            let shard = format!("{number}.safetensors");
            fs::write(folder.path().join(&shard), self.file_bytes(|other| other == name)).unwrap();
            index["weight_map"][name] = shard.into();
        }
        fs::write(folder.path().join("model.safetensors.index.json"), index.to_string()).unwrap();
        folder
    }

    pub fn load(&self) -> Result<Weights, CheckpointError> {
        load(self.save().path())
    }

    #[track_caller]
    pub fn check_at(&self, path: &Path, case: &str) -> Weights {
        let weights = load(path).unwrap_or_else(|error| panic!("{case}: {error}"));
        assert!(rows(&weights) == self.expected, "{case}: wrong weights");
        assert_eq!(weights.bias(), self.expected_bias.as_deref(), "{case}");
        weights
    }

    #[track_caller]
    pub fn check(&self, case: &str) -> Weights {
        self.check_at(self.save().path(), case)
    }
}

pub fn load(path: &Path) -> Result<Weights, CheckpointError> {
    Checkpoint::open(path)?.linear(LAYER)
}

/// Reading a slice gives what slicing the whole layer does, errors included.
#[track_caller]
pub fn check_slices(checkpoint: &Checkpoint, name: &str, case: &str) {
    let whole = checkpoint.linear(name).unwrap();
    let ranges = |size: usize| {
        let cuts = [0, 1, 8, 13, 32, 128, 256, size / 2, size, size + 1]
            .into_iter()
            .filter(move |&cut| cut <= size + 1);
        cuts.clone()
            .flat_map(move |start| cuts.clone().filter(move |&end| start <= end).map(move |end| start..end))
    };
    for slice in ranges(whole.n()).map(Slice::N).chain(ranges(whole.k()).map(Slice::K)) {
        assert!(checkpoint.linear_slice(name, &slice) == whole.sliced(&slice), "{case}: {name}, {slice:?}");
    }
    assert!(
        checkpoint.first_row(name).unwrap() == (whole.n(), whole.slice_n(0..1).unwrap()),
        "{case}: {name}"
    );
}

pub fn rows(weights: &Weights) -> Vec<Vec<f64>> {
    (0..weights.n()).map(|row| weights.dequantize_row(row)).collect()
}

#[track_caller]
pub fn assert_error<T: std::fmt::Debug>(result: Result<T, impl std::fmt::Display>, phrases: &[&str]) {
    let message = result.err().unwrap_or_else(|| panic!("no error with {phrases:?}")).to_string();
    for phrase in phrases {
        assert!(message.contains(phrase), "{phrase:?} is not in: {message}");
    }
}
