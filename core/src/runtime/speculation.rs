//! Guesses the next tokens from what followed the last few tokens earlier in the text.

/// A spare row costs nothing, so even a match of one token is worth a guess.
const SHORTEST_MATCH: usize = 1;
const LONGEST_MATCH: usize = 8;
/// A long step costs less than this many short ones. It is tried once that many short ones had every guess right.
const LONG_STEP_COST: usize = 2;

/// How many guessed tokens a device can check in one step.
#[derive(Clone, Copy, Debug, Default)]
pub struct Guesses {
    /// This many cost no more than none.
    pub free: usize,
    /// This many need a longer step.
    pub most: usize,
}

impl Guesses {
    /// How many to make after `streak` right guesses in a row. A long streak means that the reply is copying.
    pub fn worthwhile(self, streak: usize) -> usize {
        if streak > 0 && streak >= LONG_STEP_COST * self.free {
            self.most
        } else {
            self.free
        }
    }
}

/// Up to `count` tokens that followed the longest, and then the latest, earlier occurrence of the text's ending.
pub fn guess(tokens: &[u32], count: usize) -> Vec<u32> {
    let shared_len = |end: &usize| shared_ending_len(&tokens[..*end], tokens);
    // Among equal matches, `max_by_key` takes the last.
    let Some(end) = (1..tokens.len()).max_by_key(shared_len) else {
        return Vec::new();
    };
    if shared_len(&end) < SHORTEST_MATCH {
        return Vec::new();
    }
    // A copy that reaches the end of the text means that the text is repeating itself, so the guess goes round again.
    tokens[end..].iter().cycle().take(count).copied().collect()
}

/// How many tokens, up to [`LONGEST_MATCH`], two texts both end with.
fn shared_ending_len(first: &[u32], second: &[u32]) -> usize {
    let backwards = first.iter().rev().zip(second.iter().rev());
    backwards
        .take(LONGEST_MATCH)
        .take_while(|(a, b)| a == b)
        .count()
}
