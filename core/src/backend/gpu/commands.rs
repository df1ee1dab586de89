//! The commands of one submission. Dispatches that follow one another share a pass, since a pass costs the host more
//! than a dispatch does. Each dispatch still sees what those before it wrote.

pub struct Commands {
    /// The encoder can take no other command while this is open. It comes first, so that it is dropped first.
    pass: Option<wgpu::ComputePass<'static>>,
    encoder: wgpu::CommandEncoder,
}

impl Commands {
    pub fn new(device: &wgpu::Device) -> Self {
        Self {
            pass: None,
            encoder: device.create_command_encoder(&Default::default()),
        }
    }

    /// Ends any pass, so that the encoder can clear or copy.
    pub fn encoder(&mut self) -> &mut wgpu::CommandEncoder {
        self.pass = None;
        &mut self.encoder
    }

    pub fn begin_pass(&mut self, descriptor: &wgpu::ComputePassDescriptor) {
        let pass = self.encoder().begin_compute_pass(descriptor);
        self.pass = Some(pass.forget_lifetime());
    }

    /// The open pass, or a new one.
    pub fn pass(&mut self) -> &mut wgpu::ComputePass<'static> {
        if self.pass.is_none() {
            self.begin_pass(&Default::default());
        }
        self.pass.as_mut().expect("a pass has begun")
    }

    pub fn finish(self) -> wgpu::CommandBuffer {
        drop(self.pass);
        self.encoder.finish()
    }
}
