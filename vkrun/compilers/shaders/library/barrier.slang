// The barrier of shader model 6.8. It orders all memory, which is at least what any call asks for.
static const uint UAV_MEMORY = 1, GROUP_SHARED_MEMORY = 2, ALL_MEMORY = 15;
static const uint GROUP_SYNC = 1, GROUP_SCOPE = 2, DEVICE_SCOPE = 4;

[ForceInline] void Barrier<Memory>(Memory memory, constexpr uint semantics)
{
    if ((semantics & GROUP_SYNC) != 0) AllMemoryBarrierWithGroupSync();
    else AllMemoryBarrier();
}
