//! SpinQuant's `R.bin`: a learned rotation of the residual stream, and one of each layer's values.

use std::collections::BTreeMap;
use std::rc::Rc;

use xxhash_rust::xxh3::Xxh3;

use super::{refuse_lookalike, torch};
use crate::graph::Basis;
use crate::io::Source;
use crate::models::ModelConfig;
use crate::simd::dot;
use crate::{Result, ensure, error};

/// Training in f32 leaves errors a hundred times smaller. Any more would change what the model computes.
const TOLERANCE: f32 = 2e-3;

#[derive(Clone)]
pub struct LearnedRotations {
    /// Each matrix is row-major, and is listed under the basis that it stands in for.
    pub matrices: BTreeMap<Basis, Vec<f32>>,
    pub checksum: String,
}

impl LearnedRotations {
    pub async fn read(file: Rc<dyn Source>, config: &ModelConfig) -> Result<Self> {
        refuse_lookalike(&*file).await?;
        let name = file.name();
        let mut stored = torch::read(file.clone()).await?;
        let remedy = "Bring the R.bin that SpinQuant learned for this model.";
        let mut matrices = BTreeMap::new();
        let mut hasher = Xxh3::new();
        for (key, basis) in config.learned_bases()? {
            let size = basis.size();
            let matrix = stored
                .remove(&key)
                .filter(|matrix| matrix.is_float() && matrix.shape == [size as u64; 2]);
            let matrix = matrix
                .ok_or_else(|| error!(Input, "{name} has no {key} of {size} x {size}. {remedy}"))?;
            let values = matrix.read_rows(0..size).await?;
            ensure!(
                is_orthogonal(&values, size),
                Input,
                "{name}: {key} is not orthogonal. {remedy}"
            );
            hasher.update(bytemuck::cast_slice(&values));
            matrices.insert(basis, values);
        }
        if let Some(extra) = stored.keys().next() {
            return Err(error!(
                Input,
                "{name}: this model has no place for {extra:?}. {remedy}"
            ));
        }
        Ok(Self {
            matrices,
            checksum: format!("{:016x}", hasher.digest()),
        })
    }
}

/// Takes one irregular vector there and back, which costs far less than multiplying the matrix by itself.
fn is_orthogonal(matrix: &[f32], size: usize) -> bool {
    /// Squares modulo a prime follow no pattern that a faulty matrix is likely to share.
    const PRIME: usize = 1009;

    let vector: Vec<f32> = (1..=size)
        .map(|index| ((index * index % PRIME) as f32).sin())
        .collect();
    let mut error: Vec<f32> = vector.iter().map(|value| -value).collect();
    for row in matrix.chunks(size) {
        let along = dot(row, &vector);
        for (error, value) in error.iter_mut().zip(row) {
            *error += along * value;
        }
    }
    dot(&error, &error) <= TOLERANCE.powi(2) * dot(&vector, &vector)
}
