from hssvd_onnx.cli import main

main()
