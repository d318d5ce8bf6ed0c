//! Devices, tensors, layers, launches and the tuner.

use std::ffi::c_void;
use std::fmt::{Debug, Display};
use std::hash::Hash;
use std::path::Path;

use lowbit::launch::{self, Launch, Operand, Quantize, Routing, ScalesAt};
use lowbit::{
    Accumulation, Activation, ActivationScaling, DType, Device, DeviceKind, E4m3, Element, Error, Experts,
    Float, Gated, Graph, Half, Input, Linear, Quantized, RawStream, Result, StackOrder, Stream, Tensor,
    TuneError, Tuned, Tuner, Weights,
};
#[allow(unused_imports)]
use lowbit::{
    Checkpoint, CheckpointError, CheckpointErrorKind, PlainWeights, Scheme, StoredTensor, bf16, f16, quantize,
};

fn functions<'a, T, H, Y, X, Shape, Work>(_: &'a ())
where
    T: Element,
    H: Half,
    Y: Float,
    X: Into<Input<'a>>,
    Shape: AsRef<[usize]>,
    Work: FnOnce(RawStream) -> Result<()>,
{
    let _: fn() -> Result<Device> = Device::best;
    let _: fn(usize) -> Result<Device> = Device::cuda;
    let _: fn() -> Device = Device::cpu;
    let _: fn() -> Result<Device> = Device::emulator;
    let _: fn(Device, bool) -> Device = Device::force_sm80;
    let _: fn(&Device) -> DeviceKind = Device::kind;
    let _: fn(&Device) -> bool = Device::supports_fp8;
    let _: fn(&Device) -> Result<Option<usize>> = Device::free_bytes;
    let _: fn(&Device) -> &Stream = Device::stream;
    let _: fn(&Device) -> Result<Stream> = Device::new_stream;
    let _: fn(&Device, &[T], Shape) -> Result<Tensor<T>> = Device::upload;
    let _: fn(&Device, Shape) -> Result<Tensor<T>> = Device::zeros;

    let _: fn(usize, Operand, Operand, RawStream) -> Launch = Launch::new;
    let _: fn(Launch, u64, usize) -> Launch = Launch::workspace;

    let _: fn(&Device, &Weights) -> Result<Linear> = Linear::new;
    let _: fn(&Device, Gated<&Weights>) -> Result<Linear> = Linear::gated;
    let _: fn(&Device, &Weights, StackOrder) -> Result<Linear> = Linear::gated_stacked;
    let _: fn(&Device, &Experts) -> Result<Linear> = Linear::experts;
    let _: fn(&Device, Gated<&Experts>) -> Result<Linear> = Linear::gated_experts;
    let _: fn(Linear, Activation) -> Linear = Linear::activation;
    let _: fn(Linear, f32) -> Linear = Linear::alpha;
    let _: fn(Linear, f32) -> Linear = Linear::beta;
    let _: fn(Linear, f32) -> Linear = Linear::out_scale;
    let _: fn(Linear, Accumulation) -> Linear = Linear::accumulation;
    let _: fn(Linear, ActivationScaling) -> Linear = Linear::activation_scaling;
    let _: fn(Linear, bool) -> Linear = Linear::dependent_launch;
    let _: fn(&Linear) -> usize = Linear::n;
    let _: fn(&Linear) -> usize = Linear::k;
    let _: fn(&Linear) -> usize = Linear::device_bytes;
    let _: fn(&Linear, usize) -> Result<String> = Linear::describe;
    let _: fn(&Linear, usize) -> Result<()> = Linear::prepare;
    let _: fn(&Linear, usize) -> Result<usize> = Linear::workspace_bytes;
    let _: unsafe fn(&Linear, &Launch) -> Result<()> = Linear::launch;
    let _: fn(&Linear) -> Option<u64> = Linear::routing_status;
    let _: fn(&Linear) -> Result<bool> = Linear::take_routing_fault;
    let _: fn(&Linear, &Tensor<H>) -> Result<Tensor<H>> = Linear::forward;
    let _: fn(&'a Linear, X) -> Result<Tensor<Y>> = Linear::forward_as;
    let _: fn(&'a Linear, X, &mut Tensor<Y>) -> Result<()> = Linear::forward_into;

    let _: fn(X) -> Input<'a> = Input::new;
    let _: fn(Input<'a>, &'a Tensor<H>) -> Input<'a> = Input::c;
    let _: fn(Input<'a>, &'a Tensor<i32>) -> Input<'a> = Input::prefix_sums;
    let _: fn(Input<'a>, &'a Tensor<i32>) -> Input<'a> = Input::counts;

    let _: fn(&Quantized<T>) -> &Tensor<T> = Quantized::<T>::values;
    let _: fn(&Quantized<T>) -> &Tensor<f32> = Quantized::<T>::scales;

    let _: fn(Tensor<i8>, Tensor<f32>) -> Result<Quantized<i8>> = Quantized::<i8>::int8;

    let _: fn(Tensor<E4m3>, Tensor<f32>, ActivationScaling) -> Result<Quantized<E4m3>> =
        Quantized::<E4m3>::fp8;

    let _: fn(&Tensor<H>) -> Result<Quantized<i8>> = Tensor::<H>::quantize_int8;
    let _: fn(&Tensor<H>, ActivationScaling) -> Result<Quantized<E4m3>> = Tensor::<H>::quantize_fp8;
    let _: fn(&Tensor<T>) -> &[usize] = Tensor::<T>::shape;
    let _: fn(&Tensor<T>) -> &Stream = Tensor::<T>::stream;
    let _: fn(&Tensor<T>) -> Result<Vec<T>> = Tensor::<T>::to_vec;
    let _: fn(&mut Tensor<T>, &[T]) -> Result<()> = Tensor::<T>::write;
    let _: fn(&mut Tensor<T>, &Stream) -> Result<()> = Tensor::<T>::move_to;
    let _: fn(&Tensor<T>) -> u64 = Tensor::<T>::address;
    let _: fn(&Tensor<T>) -> Operand = Tensor::<T>::operand;

    let _: fn([usize; 2], Operand, Operand, u64, ActivationScaling, RawStream) -> Quantize = Quantize::new;

    let _: unsafe fn(&Device, &Quantize) -> Result<()> = launch::quantize;

    let _: fn(&Stream, &[T], Shape) -> Result<Tensor<T>> = Stream::upload;
    let _: fn(&Stream, Shape) -> Result<Tensor<T>> = Stream::zeros;
    let _: fn(&Stream) -> Result<()> = Stream::synchronize;
    let _: fn(&Stream) -> RawStream = Stream::raw;
    let _: fn(&Stream, Work) -> Result<Graph> = Stream::capture;

    let _: unsafe fn(&mut Graph) -> Result<()> = Graph::replay;

    let _: fn(&Device) -> Result<Tuner, TuneError> = Tuner::new;
    let _: fn(Tuner, usize) -> Tuner = Tuner::max_m;
    let _: fn(Tuner, DType, DType) -> Tuner = Tuner::types;
    let _: fn(Tuner, Accumulation) -> Tuner = Tuner::accumulation;
    let _: fn(&Tuner) -> &Path = Tuner::path;
    let _: fn(&Tuner, &Weights) -> Result<Vec<Tuned>, TuneError> = Tuner::tune;
    let _: fn(&Tuner, Gated<&Weights>) -> Result<Vec<Tuned>, TuneError> = Tuner::tune_gated;
    let _: fn(&Tuner, &Experts) -> Result<Vec<Tuned>, TuneError> = Tuner::tune_experts;
    let _: fn(&Tuner, Gated<&Experts>) -> Result<Vec<Tuned>, TuneError> = Tuner::tune_gated_experts;

    let _: fn(&'a Tensor<H>) -> Input<'a> = Input::from;
    let _: fn(&'a Quantized<T>) -> Input<'a> = Input::from;
    let _: fn(*mut c_void) -> RawStream = RawStream::from_ptr;
    let _: fn(RawStream) -> *mut c_void = RawStream::as_ptr;
}

const _: (RawStream, u64) = (RawStream::DEFAULT, launch::WORKSPACE_ALIGNMENT);

/// Users may build these structs and match this enum whole, so none may grow.
fn closed_types(order: StackOrder) {
    let _ = Gated { up: (), gate: () };
    let _ = Operand { address: 0u64, dtype: DType::F16, stride: 0usize };
    let (StackOrder::UpGate | StackOrder::GateUp) = order;
}

fn variants(error: Error, tuning: TuneError) {
    let _ = [DeviceKind::Cuda, DeviceKind::Emulator, DeviceKind::Cpu];
    let _: [fn(u64) -> Routing; 2] = [Routing::PrefixSums, Routing::Counts];
    let _ = [ScalesAt::None, ScalesAt::Tensor(0u64), ScalesAt::Token(0u64), ScalesAt::Block(0u64)];
    let _: [fn(String) -> Error; 5] =
        [Error::Invalid, Error::Unsupported, Error::NoGpu, Error::Driver, Error::Emulator];
    let _: fn(lowbit::formats::Error) -> Error = Error::Format;
    let _: fn(CheckpointError) -> Error = Error::Checkpoint;
    let _: fn(Error) -> TuneError = TuneError::Layer;
    let _: fn(String) -> TuneError = TuneError::WrongResult;
    if let Error::OutOfMemory { requested, free, .. } = error {
        let _: (usize, Option<usize>) = (requested, free);
    }
    if let Error::Cuda { call, code, message, .. } = error {
        let _: (&'static str, i32, String) = (call, code, message);
    }
    if let TuneError::File { path, cause, .. } = tuning {
        let _: (std::path::PathBuf, std::io::Error) = (path, cause);
    }
}

fields!(Launch {
    m: usize, x: Operand, x_scales: ScalesAt, y: Operand, c: Option<Operand>, routing: Option<Routing>,
    workspace: u64, workspace_bytes: usize, stream: RawStream
});
fields!(Quantize {
    shape: [usize; 2],
    x: Operand,
    values: Operand,
    scales: u64,
    scaling: ActivationScaling,
    stream: RawStream
});
fields!(Tuned { m: usize, untuned_us: f64, tuned_us: f64, kernel: String, candidates: usize });

implement!([Tensor<f16>, Quantized<i8>, Graph]: Debug);
implement!([Device, Stream, Linear, Tuner, Tuned]: Debug + Clone);
implement!([Input, Gated<&Weights>, Launch, Quantize]: Debug + Copy);
implement!([Operand, Routing, ScalesAt, StackOrder]: Debug + Copy + Eq);
implement!([DeviceKind, RawStream]: Debug + Copy + Eq + Hash);
implement!([RawStream]: Default);
implement!([Device, DeviceKind]: Display);
implement!([Error]: std::error::Error + From<lowbit::formats::Error> + From<CheckpointError>);
implement!([TuneError]: std::error::Error + From<Error>);
