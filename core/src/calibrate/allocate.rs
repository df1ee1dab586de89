use crate::{artifact::*, backend::*, interpreter::*, recipe::*, *};
use std::rc::Rc;
pub async fn allocate(
    _b: &Rc<dyn Backend>,
    plan: &Plan,
    _budget: Budget,
    _e: &Extras,
    _l: &Loader<'_>,
    _m: super::Method,
    _w: &[Vec<u32>],
    _p: &dyn Fn(f32),
) -> Result<Plan> {
    Ok(plan.clone())
}
pub fn linear_allowance(plan: &Plan, _: Budget, _: &Extras) -> Result<u64> {
    Ok(plan.linear_totals().0)
}
