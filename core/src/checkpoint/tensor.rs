//! A tensor in a file, and what it takes to turn it into the floats that the model computes with.

use std::ops::Range;
use std::rc::Rc;

use bytemuck::pod_collect_to_vec;
use half::slice::HalfFloatSliceExt;

use crate::backend::cpu::{TASK, in_parts};
use crate::io::Source;
use crate::safetensors::element_bytes;
use crate::simd::vectorized;
use crate::{Result, ensure};

#[derive(Clone)]
pub struct Stored {
    pub file: Rc<dyn Source>,
    pub start: u64,
    /// By its name in safetensors.
    pub dtype: String,
    pub shape: Vec<u64>,
    pub column_major: bool,
    /// Of its bytes, where the file records one.
    pub crc: Option<u32>,
}

#[derive(Clone)]
pub struct Tensor {
    pub stored: Stored,
    /// For integer codes: a scale for each group of a row's columns, and perhaps a zero point.
    pub scales: Option<Stored>,
    pub zeros: Option<Stored>,
    pub adapter: Option<Adapter>,
    /// Whether its inputs pass through a Walsh-Hadamard transform of their whole width.
    pub mixed_inputs: bool,
    /// The head size, if each head's rows are in interleaved RoPE order.
    pub interleaved: Option<usize>,
}

/// Adds `scale * up * down` to a matrix.
#[derive(Clone)]
pub struct Adapter {
    pub down: Stored,
    pub up: Stored,
    pub scale: f32,
}

impl Stored {
    pub fn width(&self) -> usize {
        self.shape[1..].iter().product::<u64>() as usize
    }

    pub fn is_float(&self) -> bool {
        matches!(self.dtype.as_str(), "F64" | "F32" | "F16" | "BF16")
    }

    /// Whether the two are known to hold the same values, without reading them.
    pub fn equals(&self, other: &Self) -> bool {
        (&self.dtype, &self.shape, self.column_major)
            == (&other.dtype, &other.shape, other.column_major)
            && (self.start == other.start || self.crc.is_some() && self.crc == other.crc)
    }

    pub async fn read_rows(&self, rows: Range<usize>) -> Result<Vec<f32>> {
        let (height, width) = (self.shape[0], self.width());
        if !self.column_major {
            return self
                .read(rows.start as u64 * width as u64, rows.len() * width)
                .await;
        }
        let mut values = vec![0.0; rows.len() * width];
        for col in 0..width {
            let column = self
                .read(col as u64 * height + rows.start as u64, rows.len())
                .await?;
            values
                .chunks_mut(width)
                .zip(column)
                .for_each(|(row, value)| row[col] = value);
        }
        Ok(values)
    }

    async fn read(&self, first: u64, count: usize) -> Result<Vec<f32>> {
        let size = element_bytes(&self.dtype).expect("checked on open");
        let bytes = self
            .file
            .read(self.start + first * size, count * size as usize)
            .await?;
        Ok(match self.dtype.as_str() {
            "F64" => bytes
                .as_chunks()
                .0
                .iter()
                .map(|&bytes| f64::from_le_bytes(bytes) as f32)
                .collect(),
            "F32" => pod_collect_to_vec(&bytes),
            "F16" => pod_collect_to_vec::<u8, half::f16>(&bytes).to_f32_vec(),
            "BF16" => in_parts(count, TASK, &|task, values| {
                let halves = &bytes.as_chunks().0[task * TASK..];
                vectorized!(for (value, &half) in values.iter_mut().zip(halves) {
                    *value = f32::from_bits(u32::from(u16::from_le_bytes(half)) << 16);
                });
            }),
            _ => bytes.iter().map(|&code| f32::from(code as i8)).collect(),
        })
    }
}

impl Tensor {
    pub fn plain(stored: Stored) -> Self {
        Self {
            stored,
            scales: None,
            zeros: None,
            adapter: None,
            mixed_inputs: false,
            interleaved: None,
        }
    }

    /// Checks that the parts fit together, once the tensor's own shape is known to be right.
    pub fn check(&self) -> Result<()> {
        let (Stored { dtype, shape, .. }, width) = (&self.stored, self.stored.width() as u64);
        ensure!(
            if self.scales.is_some() {
                dtype == "I8" || self.stored.is_float()
            } else {
                self.stored.is_float()
            },
            Unsupported,
            "it is {dtype:?}. Bring the original bf16, f16 or f32 checkpoint."
        );
        let grouped = |part: &Stored| match part.shape[..] {
            [rows] => rows == shape[0],
            [rows, groups] => rows == shape[0] && groups > 0 && width.is_multiple_of(groups),
            _ => false,
        };
        let zeros_fit =
            |zeros: &Stored| grouped(zeros) && (zeros.is_float() || zeros.dtype == "I8");
        let adapter_fits = |Adapter { down, up, .. }: &Adapter| {
            let rank = down
                .shape
                .first()
                .copied()
                .filter(|rank| (1..=width).contains(rank));
            rank.is_some_and(|rank| down.shape == [rank, width] && up.shape == [shape[0], rank])
                && down.is_float()
                && up.is_float()
        };
        ensure!(
            self.scales
                .as_ref()
                .is_none_or(|scales| grouped(scales) && scales.is_float())
                && self.zeros.as_ref().is_none_or(zeros_fit)
                && self.adapter.as_ref().is_none_or(adapter_fits),
            Input,
            "its scales, zero points or adapter do not fit it. Download the file again."
        );
        ensure!(
            !self.mixed_inputs || width.is_power_of_two(),
            Unsupported,
            "SpinQuant's Hadamard needs a feed-forward width that is a power of two, not {width}"
        );
        Ok(())
    }

    pub async fn read_rows(&self, rows: Range<usize>) -> Result<Vec<f32>> {
        let Some(head) = self.interleaved else {
            return self.read_in_stored_order(rows).await;
        };
        let (first, width) = (rows.start / head * head, self.stored.width());
        let heads = self
            .read_in_stored_order(first..rows.end.next_multiple_of(head))
            .await?;
        // Hugging Face keeps the first of every pair in a head's first half.
        let stored_row =
            |row: usize| row / head * head + row % (head / 2) * 2 + row % head / (head / 2);
        Ok(rows
            .map(|row| &heads[(stored_row(row) - first) * width..][..width])
            .collect::<Vec<_>>()
            .concat())
    }

    async fn read_in_stored_order(&self, rows: Range<usize>) -> Result<Vec<f32>> {
        let (mut values, width) = (
            self.stored.read_rows(rows.clone()).await?,
            self.stored.width(),
        );
        if let Some(zeros) = &self.zeros {
            for (group, zero) in values
                .chunks_mut(width / zeros.width())
                .zip(zeros.read_rows(rows.clone()).await?)
            {
                group.iter_mut().for_each(|value| *value -= zero);
            }
        }
        if let Some(scales) = &self.scales {
            for (group, scale) in values
                .chunks_mut(width / scales.width())
                .zip(scales.read_rows(rows.clone()).await?)
            {
                group.iter_mut().for_each(|value| *value *= scale);
            }
        }
        if let Some(Adapter { down, up, scale }) = &self.adapter {
            let rank = up.width();
            let (down, up) = (down.read_rows(0..rank).await?, up.read_rows(rows).await?);
            vectorized!({
                for (row, up) in values.chunks_mut(width).zip(up.chunks(rank)) {
                    for (down, up) in down.chunks(width).zip(up) {
                        row.iter_mut()
                            .zip(down)
                            .for_each(|(value, down)| *value += scale * up * down);
                    }
                }
            });
        }
        if self.mixed_inputs {
            // The transform is symmetric, so mixing the weight's rows equals mixing its inputs.
            values.chunks_mut(width).for_each(walsh_hadamard);
        }
        Ok(values)
    }
}

fn walsh_hadamard(values: &mut [f32]) {
    for half in (0..values.len().ilog2()).map(|level| 1 << level) {
        for pair in values.chunks_exact_mut(2 * half) {
            let (low, high) = pair.split_at_mut(half);
            low.iter_mut()
                .zip(high)
                .for_each(|(low, high)| (*low, *high) = (*low + *high, *low - *high));
        }
    }
    let factor = (values.len() as f32).sqrt().recip();
    values.iter_mut().for_each(|value| *value *= factor);
}
