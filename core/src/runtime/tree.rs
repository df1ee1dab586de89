//! The rows of a step that checks guesses: a reply's last token, and a tree of those that may follow it.

/// Each row attends to the cache and to its own ancestors, at the position that its depth gives it.
#[derive(Clone, Debug)]
pub struct Tree {
    tokens: Vec<u32>,
    /// For each row, the rows that lead from the root to it, both included.
    paths: Vec<Vec<usize>>,
}

impl Tree {
    /// The row of the token that is known.
    pub const ROOT: usize = 0;

    pub fn new(root: u32) -> Self {
        Self {
            tokens: vec![root],
            paths: vec![vec![Self::ROOT]],
        }
    }

    /// Adds a guess at what follows the row `parent`, and returns its row.
    pub fn add(&mut self, parent: usize, token: u32) -> usize {
        let row = self.tokens.len();
        self.tokens.push(token);
        self.paths.push([self.path(parent), &[row]].concat());
        row
    }

    /// The token of each row.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    pub fn guess_count(&self) -> usize {
        self.tokens.len() - 1
    }

    pub fn path(&self, row: usize) -> &[usize] {
        &self.paths[row]
    }

    pub fn depth(&self, row: usize) -> usize {
        self.paths[row].len() - 1
    }

    /// The rows that follow `row`, in the order in which they were added.
    pub fn children(&self, row: usize) -> impl Iterator<Item = usize> {
        (0..self.tokens.len()).filter(move |&child| self.path(child).ends_with(&[row, child]))
    }

    pub fn tokens_of(&self, rows: &[usize]) -> Vec<u32> {
        rows.iter().map(|&row| self.tokens[row]).collect()
    }
}
