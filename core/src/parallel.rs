//! Iterators that share their work among threads. Natively they are rayon's.
//!
//! WebAssembly has one thread, so there the same names stand for plain iterators, which shortens the page's download.

#[cfg(not(target_arch = "wasm32"))]
pub use rayon::{current_num_threads, prelude::*};

#[cfg(target_arch = "wasm32")]
pub use self::one_thread::*;

#[cfg(target_arch = "wasm32")]
mod one_thread {
    use std::slice::{Chunks, ChunksExactMut, ChunksMut, IterMut};

    pub fn current_num_threads() -> usize {
        1
    }

    pub trait ParallelSlice<T> {
        fn par_chunks(&self, len: usize) -> Chunks<'_, T>;
        fn par_chunks_mut(&mut self, len: usize) -> ChunksMut<'_, T>;
        fn par_chunks_exact_mut(&mut self, len: usize) -> ChunksExactMut<'_, T>;
        fn par_iter_mut(&mut self) -> IterMut<'_, T>;
    }

    impl<T> ParallelSlice<T> for [T] {
        fn par_chunks(&self, len: usize) -> Chunks<'_, T> {
            self.chunks(len)
        }

        fn par_chunks_mut(&mut self, len: usize) -> ChunksMut<'_, T> {
            self.chunks_mut(len)
        }

        fn par_chunks_exact_mut(&mut self, len: usize) -> ChunksExactMut<'_, T> {
            self.chunks_exact_mut(len)
        }

        fn par_iter_mut(&mut self) -> IterMut<'_, T> {
            self.iter_mut()
        }
    }

    pub trait ParallelIterator: IntoIterator + Sized {
        fn into_par_iter(self) -> Self::IntoIter {
            self.into_iter()
        }

        fn with_min_len(self, _len: usize) -> Self {
            self
        }

        fn reduce_with(
            self,
            merge: impl Fn(Self::Item, Self::Item) -> Self::Item,
        ) -> Option<Self::Item> {
            self.into_iter().reduce(merge)
        }

        fn for_each_init<Scratch>(
            self,
            init: impl Fn() -> Scratch,
            work: impl Fn(&mut Scratch, Self::Item),
        ) {
            let mut scratch = init();
            self.into_iter().for_each(|item| work(&mut scratch, item));
        }
    }

    impl<Items: IntoIterator> ParallelIterator for Items {}
}
