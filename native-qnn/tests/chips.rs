//! Each chip on the emulator. It plays one chip for the whole process, so no other test may run beside this one.

#[path = "../../core/tests/core/support.rs"]
#[expect(dead_code, reason = "shared with the core's tests")]
mod support;

mod on_emulator;

use hexquant_qnn::SOCS;
use on_emulator::assert_agrees;
use support::*;

#[test]
fn every_listed_soc_agrees_with_the_simulator() {
    let artifact = quantized(&tiny("tied"), &quick("16a4w-block"));
    for soc in SOCS {
        assert_agrees("16a4w-block", &artifact, soc);
    }
}
