//! Which positions attention may look at.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mask {
    Causal,
    Sliding(usize),
    Full,
}

impl Mask {
    pub fn window(self) -> Option<usize> {
        match self {
            Self::Sliding(window) => Some(window),
            _ => None,
        }
    }
}
