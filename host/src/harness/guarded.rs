//! A matrix with poison before it, after it and between its rows.

use std::ops::Range;

use lowbit_formats::{DType, Element};

use super::failure::Failure;
use crate::device::Device;
use crate::error::Result;
use crate::launch::Operand;
use crate::tensor::Tensor;

/// A NaN in every floating-point type, so that a stray read shows too.
pub const POISON: u8 = 0xff;
/// A multiple of every alignment that a launch wants.
const GUARD_BYTES: usize = 1024;

/// Where x, y and c lie in their buffers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Placement {
    /// Elements from an aligned address to the first row.
    pub offset: usize,
    /// Elements between one row's end and the next row.
    pub gap: usize,
}

#[derive(Debug)]
pub struct Guarded {
    memory: Tensor<u8>,
    layout: Layout,
}

#[derive(Clone, Copy, Debug)]
struct Layout {
    dtype: DType,
    shape: [usize; 2],
    placement: Placement,
}

impl Layout {
    fn stride(&self) -> usize {
        self.shape[1] + self.placement.gap
    }

    fn row(&self, row: usize) -> Range<usize> {
        let start = GUARD_BYTES + (self.placement.offset + row * self.stride()) * self.dtype.size();
        start..start + self.shape[1] * self.dtype.size()
    }
}

impl Guarded {
    /// `contents` has no gaps. If it is empty, the matrix is poison too.
    pub fn new(
        device: &Device,
        dtype: DType,
        shape: [usize; 2],
        placement: Placement,
        contents: &[u8],
    ) -> Result<Self> {
        let layout = Layout { dtype, shape, placement };
        let mut image = vec![POISON; layout.row(shape[0]).start + GUARD_BYTES];
        for (row, bytes) in contents.chunks(layout.row(0).len().max(1)).enumerate() {
            image[layout.row(row)].copy_from_slice(bytes);
        }
        Ok(Self { memory: device.upload(&image, [image.len()])?, layout })
    }

    /// Scales or a table, which are promised no more than their own alignment.
    pub fn vector<T: Element>(device: &Device, values: &[T]) -> Result<Self> {
        let placement = Placement { offset: 1, gap: 0 };
        Self::new(device, T::DTYPE, [1, values.len()], placement, bytemuck::cast_slice(values))
    }

    /// A workspace full of poison.
    pub fn workspace(device: &Device, bytes: usize) -> Result<Self> {
        Self::new(device, DType::U8, [1, bytes], Placement::default(), &[])
    }

    pub fn operand(&self) -> Operand {
        let address = self.memory.address() + self.layout.row(0).start as u64;
        Operand { address, dtype: self.layout.dtype, stride: self.layout.stride() }
    }

    pub fn row_bytes(&self) -> usize {
        self.layout.row(0).len()
    }

    /// Checks an input after a launch.
    pub fn check_unchanged(&self, name: &str, original: &[u8]) -> Result<(), Failure> {
        if self.read(name)? == original {
            Ok(())
        } else {
            Err(Failure::StrayWrite(format!("{name} changed")))
        }
    }

    /// The contents with no gaps, if the poison around them is whole.
    pub fn read(&self, name: &str) -> Result<Vec<u8>, Failure> {
        let (mut image, mut contents) = (self.memory.to_vec()?, Vec::new());
        for row in 0..self.layout.shape[0] {
            contents.extend_from_slice(&image[self.layout.row(row)]);
            image[self.layout.row(row)].fill(POISON);
        }
        match image.iter().position(|&byte| byte != POISON) {
            Some(at) => {
                let offset = at as isize - self.layout.row(0).start as isize;
                Err(Failure::StrayWrite(format!(
                    "a byte outside {name} was written, {offset} from its start"
                )))
            }
            None => Ok(contents),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_before_between_or_after_the_rows_is_caught() {
        let placement = Placement { offset: 1, gap: 3 };
        for offset in [-1, 4, 9, 14] {
            let mut matrix = Guarded::new(&Device::cpu(), DType::F16, [2, 2], placement, &[7; 8]).unwrap();
            assert_eq!(matrix.read("y").unwrap(), [7; 8]);
            let mut image = matrix.memory.to_vec().unwrap();
            image[(GUARD_BYTES + 2).strict_add_signed(offset)] = 0;
            matrix.memory.write(&image).unwrap();
            let message = matrix.read("y").unwrap_err().to_string();
            assert_eq!(message, format!("a byte outside y was written, {offset} from its start"));
        }
    }
}
