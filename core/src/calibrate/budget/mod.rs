//! Spends a recipe's budget: finds which weights need the most bits, and gives them more.

mod allocate;
mod greedy;
mod output;
mod rounding;
mod sensitivity;

pub(crate) use allocate::spend_evenly_beside;
pub use allocate::{spare_bytes, spend_evenly};

use super::Context;
use crate::Result;
use crate::artifact::Extras;
use crate::recipe::Plan;

/// Returns a plan that has a format for each layer, and no budget. `on_progress` is told the share that is done.
pub async fn spend(
    context: &Context<'_>,
    extras: &Extras,
    on_progress: &dyn Fn(f32),
) -> Result<Plan> {
    let Some(budget) = context.plan.recipe.budget else {
        return Ok(context.plan.clone());
    };
    let costs = sensitivity::measure(context, on_progress).await?;
    allocate::allocate(context.plan, budget, extras, &costs)
}
