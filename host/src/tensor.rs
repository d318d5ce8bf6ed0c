//! Typed arrays on a device.

use std::marker::PhantomData;

use lowbit_formats::limits::check_tokens;
use lowbit_formats::{DType, Element};

use crate::backend::Operand;
use crate::buffer::Buffer;
use crate::error::{Error, Result, ensure};
use crate::gpu::Gpu;
use crate::stream::Stream;

/// A dense row-major array on a device. A layer sees `[..., K]` as a matrix whose rows are the leading axes.
///
/// It may be dropped at any time. The memory of a call's result then goes back to its stream, for later results, and
/// nothing waits. Any other tensor waits for the work that lowbit has queued, as does a result that has changed streams or
/// has given its address.
///
/// ```
/// # let device = lowbit::Device::best()?;
/// let mut ids = device.upload(&[1, 2, 3, 4], [2, 2])?;
/// ids.write(&[5, 6, 7, 8])?;
/// assert_eq!((ids.shape(), ids.to_vec()?), (&[2, 2][..], vec![5, 6, 7, 8]));
/// # Ok::<(), lowbit::Error>(())
/// ```
#[derive(Debug)]
pub struct Tensor<T> {
    pub(crate) untyped: Untyped,
    element: PhantomData<T>,
}

/// A tensor whose element type is a value.
#[derive(Debug)]
pub(crate) struct Untyped {
    buffer: Buffer,
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub stream: Stream,
}

impl Stream {
    /// Copies row-major values to a new tensor.
    pub fn upload<T: Element>(&self, values: &[T], shape: impl AsRef<[usize]>) -> Result<Tensor<T>> {
        check_fills(values, shape.as_ref())?;
        let mut tensor =
            Tensor::allocate(self, shape.as_ref(), |stream, bytes| Buffer::new(stream.gpu(), bytes))?;
        tensor.untyped.buffer.write(bytemuck::cast_slice(values))?;
        Ok(tensor)
    }

    /// A new tensor of zeros.
    pub fn zeros<T: Element>(&self, shape: impl AsRef<[usize]>) -> Result<Tensor<T>> {
        Tensor::allocate(self, shape.as_ref(), |stream, bytes| Buffer::zeroed(stream.gpu(), bytes))
    }
}

impl<T: Element> Tensor<T> {
    pub(crate) fn allocate(
        stream: &Stream,
        shape: &[usize],
        allocator: fn(&Stream, usize) -> Result<Buffer>,
    ) -> Result<Self> {
        let buffer = allocator(stream, element_count::<T>(shape)? * size_of::<T>())?;
        let untyped = Untyped { buffer, dtype: T::DTYPE, shape: shape.to_vec(), stream: stream.clone() };
        Ok(Self { untyped, element: PhantomData })
    }

    /// The size of each axis, outermost first.
    pub fn shape(&self) -> &[usize] {
        &self.untyped.shape
    }

    /// The stream on which layers that take this tensor run.
    pub fn stream(&self) -> &Stream {
        &self.untyped.stream
    }

    /// Waits for the stream, and copies the values to the host.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        self.untyped.download()
    }

    /// Waits for the stream, and replaces every value. The address stays the same.
    pub fn write(&mut self, values: &[T]) -> Result<()> {
        check_fills(values, self.shape())?;
        self.stream().synchronize()?;
        self.untyped.buffer.write(bytemuck::cast_slice(values))
    }

    /// Waits for the tensor's stream, and hands the tensor to another of the same device. Nothing is copied.
    pub fn move_to(&mut self, stream: &Stream) -> Result<()> {
        self.stream().check_device("the tensor", stream.gpu())?;
        self.stream().synchronize()?;
        self.untyped.buffer.share();
        self.untyped.stream = stream.clone();
        Ok(())
    }

    /// The first element's device address, a multiple of 256, for the [launch API](crate::launch).
    pub fn address(&self) -> u64 {
        self.untyped.buffer.share();
        self.untyped.address()
    }

    /// The tensor as a matrix of the [launch API](crate::launch).
    pub fn operand(&self) -> Operand {
        self.untyped.buffer.share();
        self.untyped.operand()
    }
}

impl Untyped {
    pub fn address(&self) -> u64 {
        self.buffer.address()
    }

    pub fn operand(&self) -> Operand {
        Operand { address: self.address(), dtype: self.dtype, stride: self.matrix_shape()[1] }
    }

    /// The leading axes as one, and the last.
    pub fn matrix_shape(&self) -> [usize; 2] {
        self.shape.split_last().map_or([1, 1], |(&columns, leading)| [leading.iter().product(), columns])
    }

    /// This shape with another last axis.
    pub fn shape_with_columns(&self, columns: usize) -> Vec<usize> {
        [&self.shape[..self.shape.len().saturating_sub(1)], &[columns]].concat()
    }

    pub fn elements(&self) -> usize {
        self.buffer.bytes() / self.dtype.size()
    }

    /// Waits for the stream, and copies the values to the host. `T` has their size.
    pub fn download<T: Element>(&self) -> Result<Vec<T>> {
        let requested = self.buffer.bytes();
        let mut values = bytemuck::try_zeroed_vec(requested / size_of::<T>())
            .map_err(|()| Error::OutOfMemory { requested, free: None })?;
        self.stream.synchronize()?;
        self.buffer.read(bytemuck::cast_slice_mut(&mut values))?;
        Ok(values)
    }

    /// Checks it as the x of a layer on `gpu` that takes rows of `columns`, which are called `what`. Gives M.
    pub fn check_as_x(&self, gpu: Option<&Gpu>, what: &str, columns: usize) -> Result<usize> {
        self.stream.check_device("x", gpu)?;
        let [m, actual] = self.matrix_shape();
        ensure!(
            actual == columns,
            "x has the shape {:?}, but its last axis must be {what}, {columns}",
            self.shape
        );
        check_tokens(m)?;
        Ok(m)
    }

    /// Checks that it has x's stream, and a row of `columns` for each of x's.
    pub fn check_beside(&self, name: &str, x: &Self, columns: usize) -> Result<()> {
        self.stream.check_same(name, &x.stream)?;
        ensure!(
            self.matrix_shape() == [x.matrix_shape()[0], columns],
            "{name} has the shape {:?}, but this layer and x need {:?}",
            self.shape,
            x.shape_with_columns(columns)
        );
        Ok(())
    }
}

/// The product of a shape. No product of only some of its axes overflows either.
fn element_count<T>(shape: &[usize]) -> Result<usize> {
    let bound = shape.iter().try_fold(size_of::<T>(), |bytes, &axis| bytes.checked_mul(axis.max(1)));
    ensure!(
        bound.is_some_and(|bytes| bytes <= isize::MAX as usize),
        "the shape {shape:?} is too large for any memory"
    );
    Ok(shape.iter().product())
}

fn check_fills<T>(values: &[T], shape: &[usize]) -> Result<()> {
    let count = element_count::<T>(shape)?;
    ensure!(
        values.len() == count,
        "the shape {shape:?} needs {count} values, but {} were given",
        values.len()
    );
    Ok(())
}
