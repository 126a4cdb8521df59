# pattern: matches the names that drivers and clusters give the card, in lower case, split into words.
# memory_mib: as nvidia-smi shows it, with ECC on where that is the default.
# half_tflops: dense, with fp32 accumulation. nvlink_gb_per_s: one direction, on boards that have it.
# host_gib: the RAM for each card that a hardware name assumes. cost: a rank, with t4-small as 1.
t4:
  {pattern: t4, aliases: [t4-16gb], memory_mib: 15360, capability: [7, 5],
   half_tflops: 65, fp32_tflops: 8.1, host_gib: 32, cost: 1.6}
v100-16gb:
  {pattern: v100, aliases: [v100], memory_mib: 16384, capability: [7, 0],
   half_tflops: 125, fp32_tflops: 15.7, nvlink_gb_per_s: 150, host_gib: 60, cost: 2.2}
v100-32gb:
  {pattern: 'v100s?', memory_mib: 32768, capability: [7, 0],
   half_tflops: 125, fp32_tflops: 15.7, nvlink_gb_per_s: 150, host_gib: 64, cost: 3.2}
l4:
  {pattern: l4, aliases: [l4-24gb], memory_mib: 23034, capability: [8, 9],
   half_tflops: 121, fp32_tflops: 30.3, host_gib: 48, cost: 2.1}
a10g:
  {pattern: 'a10g?', aliases: [a10, a10g-24gb], memory_mib: 23028, capability: [8, 6],
   half_tflops: 70, fp32_tflops: 31.5, host_gib: 48, cost: 2.6}
l40s:
  {pattern: l40s, aliases: [l40s-48gb], memory_mib: 46068, capability: [8, 9],
   half_tflops: 362, fp32_tflops: 91.6, host_gib: 96, cost: 4.5}
a100-40gb:
  {pattern: a100, aliases: [a100], memory_mib: 40960, capability: [8, 0],
   half_tflops: 312, fp32_tflops: 19.5, nvlink_gb_per_s: 300, host_gib: 120, cost: 5}
a100-80gb:
  {pattern: a100, memory_mib: 81920, capability: [8, 0],
   half_tflops: 312, fp32_tflops: 19.5, nvlink_gb_per_s: 300, host_gib: 140, cost: 6.4}
h100-80gb:
  {pattern: h100, aliases: [h100], memory_mib: 81559, capability: [9, 0],
   half_tflops: 989, fp32_tflops: 67, nvlink_gb_per_s: 450, host_gib: 240, cost: 10}
h200:
  {pattern: h200, aliases: [h200-141gb], memory_mib: 143771, capability: [9, 0],
   half_tflops: 989, fp32_tflops: 67, nvlink_gb_per_s: 450, host_gib: 240, cost: 12.5}
b200:
  {pattern: b200, aliases: [b200-180gb], memory_mib: 183359, capability: [10, 0],
   half_tflops: 2250, fp32_tflops: 75, nvlink_gb_per_s: 900, host_gib: 250, cost: 18}
rtx3090:
  {pattern: '(rtx)?3090', aliases: [rtx-3090, '3090'], memory_mib: 24576, capability: [8, 6],
   half_tflops: 71, fp32_tflops: 35.6, host_gib: 32, cost: 2.3}
rtx4090:
  {pattern: '(rtx)?4090', aliases: [rtx-4090, '4090'], memory_mib: 24564, capability: [8, 9],
   half_tflops: 165, fp32_tflops: 82.6, host_gib: 64, cost: 2.8}
rtx5090:
  {pattern: '(rtx)?5090', aliases: [rtx-5090, '5090'], memory_mib: 32607, capability: [12, 0],
   half_tflops: 210, fp32_tflops: 105, host_gib: 64, cost: 3.4}
